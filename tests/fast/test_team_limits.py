"""A team's tokens a minute, requests a minute and requests at once, and what its SDK is told."""

import asyncio
import math
import random

import anthropic
import openai
import pytest

from baton.common.errors import RequestError
from baton.router.front.http.errors import error_response
from baton.router.request import meter
from baton.state import request_slots
from baton.state.request_slots import RequestSlots
from baton.state.token_buckets import TokenBuckets
from harness.events import token_ids
from harness.scripted import MODEL, Script, expected_tokens
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough

HELLO = [{"role": "user", "content": "Hello"}]


class Team:
    def __init__(self, stack, path):
        self.stack, self.path = stack, path

    def limit(self, **limits):
        self.path.write_text(str([{"name": "team", "key": "secret", **limits}, {"name": "other", "key": "other"}]))

    async def router(self, **settings):
        front = await self.stack.add_router(keys=str(self.path), resume_grace_seconds=0, **settings)
        front.http.headers["authorization"] = "Bearer secret"
        return front

    async def start(self, **limits):
        self.limit(**limits)
        self.engine = (await self.stack.add_worker("generation", Script(step_seconds=0))).engine
        return await self.router()


@pytest.fixture
def team(stack, tmp_path):
    return Team(stack, tmp_path / "keys.yaml")


def post(front, body=None, path="/v1/completions", **headers):
    return front.http.post(path, json=body or completion(), headers=headers)


async def draw(front, tokens, limit):
    """As other requests of the team would. Returns the level."""
    return (await TokenBuckets(front.router.store).draw("team", limit, tokens, may_overdraw=True)).level


async def test_no_choice_of_n_prompts_or_max_tokens_gets_past_the_limit(team):
    front, rng, outcomes = await team.start(tokens_per_minute=100), random.Random(0), set()
    for _ in range(40):
        prompts = [[1000] * rng.choice([1, 7, 60]) for _ in range(rng.choice([1, 1, 2, 12]))]
        n, max_tokens = rng.choice([1, 2, 16]), rng.choice([None, None, 1, 48, 600])
        await draw(front, -100, 100)
        reply = await post(front, completion(max_tokens, prompt=prompts, n=n, temperature=1))
        outcomes.add((reply.status_code, max_tokens is None))
        most = sum(len(prompt) + n * (max_tokens or 1) for prompt in prompts)
        if reply.is_success:
            assert reply.json()["usage"]["total_tokens"] <= 100
            assert not max_tokens or reply.json()["usage"]["total_tokens"] == most, "a given max_tokens is never cut"
        else:
            assert most > 100 or (max_tokens is None and len(prompts) > 1)
            assert (reply.headers["x-should-retry"], "retry-after" in reply.headers) == ("false", False)
            assert "x-ratelimit-remaining-tokens" in reply.headers
    assert outcomes == {(200, False), (200, True), (429, False), (429, True)}


async def test_a_call_without_max_tokens_ends_at_the_limit_on_every_route(team):
    front = await team.start(tokens_per_minute=100)
    for path, body in ("/v1/chat/completions", {"messages": HELLO}), ("/v1/responses", {"input": "Hello"}):
        await draw(front, -100, 100)
        assert (await post(front, body, path)).json()["usage"]["total_tokens"] == 100
    for path, body in (
        ("/v1/chat/completions", {"messages": HELLO, "min_tokens": 90}),
        ("/v1/chat/completions", {"messages": HELLO, "max_completion_tokens": 90}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 90}),
        ("/v1/messages", {"model": MODEL, "messages": HELLO, "max_tokens": 90}),
    ):
        reply = await post(front, body, path)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")


async def test_a_long_answer_within_the_limit_keeps_its_worker(team):
    front = await team.start(tokens_per_minute=5000)
    team.engine.script.step_seconds = 0.0002
    reply = await post(front, completion(800))
    assert (reply.json()["choices"][0]["token_ids"], team.engine.submitted) == (expected_tokens(PROMPT, 800), 1)


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "once"}])
async def test_an_answer_that_outruns_the_bucket_waits_off_its_worker_and_loses_nothing(team, monkeypatch, headers):
    monkeypatch.setattr(meter, "_REFUND_CHECK_SECONDS", 0.01)
    front = await team.start(tokens_per_minute=2000)
    await draw(front, 900, 2000)
    asking = asyncio.create_task(post(front, completion(900, n=2, temperature=1), **headers))
    await until(lambda: team.engine.submitted and not team.engine.jobs)
    (request,) = front.router.requests.live.values()
    assert 1024 <= request.recorder.record.output_tokens < 1800
    newcomer = await post(front)
    assert (newcomer.status_code, newcomer.headers["x-should-retry"], asking.done()) == (429, "true", False)
    await draw(front, -900, 2000)
    choices = (await asking).json()["choices"]
    assert [each["token_ids"] for each in choices] == [expected_tokens(PROMPT, 900, choice) for choice in (0, 1)]


async def test_a_client_that_leaves_while_it_waits_pays_only_for_what_it_got(team):
    front = await team.start(tokens_per_minute=1100)
    await draw(front, 580, 1100)
    async with front.stream(completion(1050)):
        await until(lambda: team.engine.submitted and not team.engine.jobs)
        (request,) = front.router.requests.live.values()
        spent = request.recorder.record.output_tokens
        assert await draw(front, 0, 1100) < -300
    async with asyncio.timeout(5):
        while (level := await draw(front, 0, 1100)) < 520 - len(PROMPT) - spent:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert level < 520 - spent + 200  # it refills meanwhile


@pytest.mark.parametrize("later_limit", [300, 50])
async def test_a_resumed_call_gets_no_second_allowance(team, later_limit):
    first, seen = await team.start(tokens_per_minute=300), []
    call = {"messages": HELLO, "return_token_ids": True}, "/v1/chat/completions"
    team.engine.script.step_seconds = 0.002
    async with first.stream(*call, idempotency_key="once") as (_, events):
        prompt = (await anext(events)).data["prompt_token_ids"]
        while len(token_ids(seen)) < 30:
            seen.append(await anext(events))
    await until(lambda: not first.router.requests.live)
    team.limit(tokens_per_minute=later_limit)
    second = await team.router()
    await draw(second, -300, later_limit)
    async with second.stream(*call, idempotency_key="once", last_event_id=seen[-1].id) as (_, events):
        tokens = token_ids(seen + [event async for event in events])
    assert tokens == expected_tokens(prompt, len(tokens))
    assert len(prompt + tokens) == 300 if later_limit == 300 else len(prompt + tokens) < 300


async def test_requests_a_minute_hold_across_routers_with_openais_headers(team):
    first, second = await team.start(requests_per_minute=2), await team.router()
    replies = [await post(front, origin="http://app.example") for front in (first, second, first)]
    seen = [(each.status_code, each.headers["x-ratelimit-remaining-requests"]) for each in replies]
    assert seen == [(200, "1"), (200, "0"), (429, "0")]
    headers = replies[-1].headers
    assert (headers["x-ratelimit-limit-requests"], headers["x-should-retry"]) == ("2", "true")
    assert 20 < int(headers["retry-after"]) <= 30 < float(headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    told = {name for name in headers if name.startswith(("x-ratelimit", "x-should", "retry"))}
    assert told <= set(headers["access-control-expose-headers"].split(", "))
    assert (await first.http.get("/v1/models")).is_success
    assert (await post(first, authorization="Bearer other")).is_success


async def test_requests_at_once_hold_across_routers_and_a_reply_frees_its_slot(team, monkeypatch):
    monkeypatch.setattr(request_slots, "LEASE_SECONDS", 0.4)
    first, second = await team.start(concurrent_requests=1, requests_per_minute=30), await team.router()
    team.engine.script.step_seconds = 0.01
    async with first.stream(completion(100_000)):
        await asyncio.sleep(0.5)  # past its first lease
        refusals = [await post(front) for front in (first, second)]
        assert [(each.status_code, each.headers["retry-after"]) for each in refusals] == [(429, "1")] * 2
        assert refusals[1].headers["x-ratelimit-remaining-requests"] == "29", "a refused call uses no other limit"
        assert (await post(second, authorization="Bearer other")).is_success
    await team.stack.wait_until_idle()
    bodies = [completion(1), completion(1, stream=True), completion(-1), completion(model="unknown")]
    statuses = [(await post(front, body)).status_code for body in bodies for front in (first, second)]
    assert statuses == [200] * 4 + [400] * 2 + [404] * 2


async def test_a_call_that_resumes_another_takes_no_second_slot(team):
    first, second = await team.start(concurrent_requests=1), await team.router()
    team.engine.script.step_seconds = 0.01
    async with (
        first.stream(completion(100_000), idempotency_key="once"),
        second.stream(completion(100_000), idempotency_key="once") as (reply, _),
    ):
        assert reply.is_success
        await until(lambda: not first.router.requests.live)
        assert (await post(first, **{"idempotency-key": "another"})).status_code == 429


async def test_a_dead_routers_slot_ends_with_its_lease(team, monkeypatch):
    monkeypatch.setattr(request_slots, "LEASE_SECONDS", 0.4)
    front = await team.start(concurrent_requests=1)
    assert await RequestSlots(front.router.store).take("team", 1, "never", "renewed")
    assert (await post(front)).status_code == 429
    await asyncio.sleep(0.4)
    assert (await post(front)).status_code == 200


async def test_without_redis_a_router_counts_requests_alone(tmp_path):
    async with Stack(None) as stack:
        team, worker = Team(stack, tmp_path / "keys.yaml"), (await stack.add_worker("generation")).worker
        team.limit(concurrent_requests=1, requests_per_minute=2)
        front = await team.router(workers=(f"127.0.0.1:{worker.settings.port}",))
        async with front.stream(completion(100_000)):
            assert "1 requests at once" in (await post(front)).text
        await until(lambda: not any(front.router.request_limits._slots._own.values()))  # it has seen the client leave
        resumable = await post(front, **{"idempotency-key": "needs Redis"})
        assert (resumable.status_code, resumable.headers["x-should-retry"]) == (503, "false")
        assert "2 requests a minute" in (await post(front)).text


async def test_the_sdks_retry_only_what_can_pass(team):
    front = await team.start(tokens_per_minute=6000)
    options, refused = {"api_key": "secret", "max_retries": 1}, front.router.metrics.rejected.labels(429)._value
    async with (
        openai.AsyncOpenAI(base_url=f"{front.router.url}/v1", **options) as theirs,
        anthropic.AsyncAnthropic(base_url=front.router.url, **options) as others,
    ):
        for create in (theirs.chat.completions.create, others.messages.create):
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)):
                await create(model=MODEL, messages=HELLO, max_tokens=7000)
        assert refused.get() == 2
        await draw(front, 6000, 6000)
        reply = await theirs.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=60)
        assert (reply.usage.completion_tokens, refused.get()) == (60, 3)


@pytest.mark.parametrize(
    ("error", "should_retry", "retry_after"),
    [
        (RequestError(400, ""), "false", None),
        (RequestError(408, ""), "true", None),
        (RequestError(409, ""), "false", None),
        (RequestError(429, "", retry_after=0.0), "true", "1"),
        (RequestError(429, "", retry_after=math.inf), "false", None),
        (RequestError(500, "", retry_after=60, should_retry=False), "false", "60"),
        (RequestError(503, ""), "true", "5"),
    ],
)
def test_a_refusal_says_whether_and_when_to_retry(error, should_retry, retry_after):
    headers = error_response(error, "/v1/completions").headers
    assert (headers["x-should-retry"], headers.get("retry-after")) == (should_retry, retry_after)


async def test_a_refusal_of_vllms_says_so_too(front):
    reply = await post(front, completion(temperature=-1))
    assert (reply.status_code, reply.headers.get_list("x-should-retry")) == (400, ["false"])
