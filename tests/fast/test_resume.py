"""Requests with an Idempotency-Key."""

import asyncio
import uuid

import anthropic
import pytest

from harness.events import parse_events, token_ids
from harness.scripted import expected_tokens
from tests.support.stack import PROMPT, completion, until

pytestmark = pytest.mark.thorough

HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "/v1/completions": completion(40, prompt=[PROMPT, [2000]], n=2, stream_options={"include_usage": True}),
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 40, "n": 2},
    "/v1/messages": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "messages": HELLO, "max_tokens": 40},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 40},
}


@pytest.fixture(scope="module")
async def other(front, shared_stack):
    return await shared_stack.add_router()


@pytest.fixture
def key():
    return uuid.uuid4().hex


def ask(front, key, body, path="/v1/completions", **headers):
    return front.http.post(path, json=body, headers={"Idempotency-Key": key, **headers})


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("seen", [1, 9])
async def test_another_router_sends_exactly_the_rest(front, other, key, path, seen):
    async with front.stream(REQUESTS[path], path, Idempotency_Key=key) as (first, events):
        before = [await anext(events) for _ in range(seen)]
    async with other.stream(REQUESTS[path], path, Idempotency_Key=key, Last_Event_ID=before[-1].id) as (second, events):
        after = [event async for event in events]
    whole = parse_events((await ask(front, key, REQUESTS[path] | {"stream": True}, path)).text)
    assert before + after == whole
    assert [event.id for event in whole] == [str(number + 1) for number in range(len(whole))]
    assert first.headers["X-Request-Id"] == second.headers["X-Request-Id"]
    if path == "/v1/completions":
        assert token_ids(whole, 3) == expected_tokens([2000], 40, 1)


@pytest.mark.parametrize("path", REQUESTS)
async def test_a_finished_request_gives_its_stored_result(front, other, shared_stack, key, path):
    first = await ask(front, key, REQUESTS[path], path)
    submitted = [each.engine.submitted for each in shared_stack.workers]
    assert (await ask(other, key, dict(reversed(REQUESTS[path].items())), path)).json() == first.json()
    assert [each.engine.submitted for each in shared_stack.workers] == submitted


async def test_a_replay_leaves_the_finished_record_alone(front, other, key):
    path = f"/v1/requests/{(await ask(front, key, completion())).headers['X-Request-Id']}"
    await asyncio.sleep(0.15)
    record = (await front.http.get(path)).json()
    await ask(other, key, completion())
    await asyncio.sleep(0.15)
    assert (await other.http.get(path)).json() == record


async def test_the_newer_call_fences_off_the_older(front, other, key):
    async with front.stream(completion(300), Idempotency_Key=key) as (_, events):
        older = [await anext(events)]
        newer = parse_events((await ask(other, key, completion(300, stream=True))).text)
        older += [event async for event in events]
    assert older[-2].data["error"]["code"] == 409
    assert older[:-2] == newer[: len(older) - 2]
    assert token_ids(newer) == expected_tokens(PROMPT, 300)


async def test_a_key_belongs_to_one_body_and_one_credential(front, key):
    assert (await ask(front, key, completion(-1))).status_code == 400
    assert (await ask(front, key, completion(4))).status_code == 200
    assert (await ask(front, key, completion(5))).status_code == 422
    assert (await ask(front, key, completion(5), Authorization="Bearer other")).status_code == 200


async def test_there_is_nothing_to_resume_under_an_unknown_key(front, key):
    assert (await ask(front, key, completion(stream=True), **{"Last-Event-ID": "3"})).status_code == 410
    assert (await ask(front, key, completion(stream=True), **{"Last-Event-ID": "x"})).status_code == 400


async def test_abandoned_work_stops_and_nothing_stored_holds_a_prompt_and_only_usage_lasts_for_ever(stack, key):
    front = await stack.start(resume_grace_seconds=0.3)
    async with front.stream(completion(100_000, prompt="a secret"), Idempotency_Key=key) as (_, events):
        await anext(events)
    await asyncio.sleep(0.1)
    assert front.router.requests.live
    await until(lambda: not front.router.requests.live)
    await stack.wait_until_idle()
    redis = front.router.store._redis
    names = await redis.keys(front.router.store.key("*"))
    assert any(b":log:" in name for name in names)
    for name in names:
        assert await redis.ttl(name) > 0 or b":usage-v1:" in name
        assert b"secret" not in await redis.dump(name)
        assert key.encode() not in name


@pytest.mark.parametrize("path", REQUESTS)
async def test_an_event_id_past_the_end_is_refused(front, key, path):
    body = REQUESTS[path] | {"stream": True}
    last = parse_events((await ask(front, key, body, path)).text)[-1].id
    assert (await ask(front, key, body, path, **{"Last-Event-ID": last})).text == ""
    assert (await ask(front, key, body, path, **{"Last-Event-ID": str(int(last) + 1)})).status_code == 410


@pytest.mark.parametrize("loss", ["evicted", "failed over"])
async def test_a_log_that_has_lost_outputs_is_never_spliced(stack, key, loss):
    front, body = await stack.start(resume_grace_seconds=0), completion(2000, stream=True)
    async with front.stream(body, Idempotency_Key=key) as (_, events):
        last = [await anext(events) for _ in range(20)][-1].id
        owned_log = next(iter(front.router.requests.live.values())).owned_log
    await until(lambda: not front.router.requests.live)
    scripts = {
        "evicted": "redis.call('DEL', KEYS[2])",
        "failed over": "redis.call('LTRIM', KEYS[2], 0, 4) redis.call('HSET', KEYS[1], 'length', 5)",
    }
    await front.router.store.run(scripts[loss], owned_log.keys)
    for _ in range(6):
        assert (await ask(front, key, body, **{"Last-Event-ID": last})).status_code == 410
    await until(lambda: not any("keep_storing" in repr(task) and not task.done() for task in asyncio.all_tasks()))


async def test_anthropics_stream_helper_resumes(front, key):
    async with anthropic.AsyncAnthropic(base_url=front.router.url, api_key="any") as client:

        async def text(**headers):
            async with client.messages.stream(**REQUESTS["/v1/messages"], extra_headers=headers) as stream:
                assert stream.request_id
                return (await stream.get_final_message()).content[0].text

        whole = await text(**{"Idempotency-Key": key})
        rest = await text(**{"Idempotency-Key": key, "Last-Event-ID": "9"})
    assert whole.endswith(rest)
    assert 0 < len(rest) < len(whole)


async def test_a_log_of_several_pages_replays_whole(front, other, key):
    body = completion(60, prompt=[PROMPT, [2000]], n=20, stream=True)
    assert (await ask(front, key, body)).text == (await ask(other, key, body)).text
