"""An operator finds a request by any of its ids, in a list, and in the log."""

import asyncio
import logging

import pytest

from baton.cli.main import parse
from harness.events import parse_events
from harness.scripted import MODEL, POISON
from tests.support.stack import completion

pytestmark = pytest.mark.thorough

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": completion(),
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages": {"model": MODEL, "messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_record_is_found_by_each_id(front, path, stream):
    own = f"trace{path}:{stream}"
    reply = await front.http.post(path, json=BODIES[path] | {"stream": stream}, headers={"X-Request-Id": own})
    body = parse_events(reply.text)[0].data if stream else reply.json()
    body_id = (body.get("message") or body.get("response") or body)["id"]
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    for wait in (0, 0.2):  # before and after it is in Redis
        await asyncio.sleep(wait)
        for name in (own, body_id):
            record = (await front.http.get(f"/v1/requests/{name}")).json()
            assert (record["id"], record["response_id"]) == (reply.headers["request-id"], body_id)


async def test_callers_who_use_one_id_each_find_their_own(stack):
    front = await stack.start(api_key=("ann", "bob", "cy"))
    sent = {}
    for key in ("ann", "bob"):
        headers = {"x-api-key": key, "x-request-id": "same"}
        sent[key] = (await front.http.post("/v1/completions", json=completion(), headers=headers)).headers["request-id"]
    await asyncio.sleep(0.2)
    for key in ("ann", "bob", "cy"):
        found = await front.http.get("/v1/requests/same", headers={"x-api-key": key})
        assert found.json().get("id") == sent.get(key)


async def test_requests_are_listed_and_logged(stack, caplog, capsys):
    caplog.set_level(logging.INFO, "baton")
    front = await stack.start(max_crashes=1, disaggregate="always")
    bodies = completion(100), completion(2), completion(prompt=[POISON])
    slow, quick, failed = [(await front.http.post("/v1/completions", json=b)).headers["request-id"] for b in bodies]
    await asyncio.sleep(0.2)

    async def listed(*arguments):
        args = parse(["requests", *arguments, f"--url={front.router.url}"])
        assert await asyncio.to_thread(args.run, args) == 0
        return [word for word in capsys.readouterr().out.split() if word.startswith("req_")]

    assert await listed() == [failed, quick, slow]
    assert await listed("slowest", "--limit=1") == [slow]
    assert await listed("failed") == [failed]
    lines = {each.request_id: each.message for each in caplog.records if each.message.startswith("Request ")}
    assert lines.keys() == {slow, quick, failed}
    assert "3 tokens in (0 cached), 100 out, on context-0 > generation-1" in lines[slow]


async def test_poison_is_not_retried_by_sdks_or_at_another_router(stack):
    first, second = await stack.start(max_crashes=1), await stack.add_router(max_crashes=1)
    for front in (first, first, second):
        reply = await front.http.post("/v1/completions", json=completion(prompt=[POISON]))
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert 0 < int(reply.headers["retry-after"]) <= 60
        await asyncio.sleep(1.2)
    assert sum(each.engine.submitted for each in stack.workers) == 1


async def test_a_full_queue_is_no_failure(stack):
    front = await stack.start(max_queued=0)
    front.router.pool.queue._plan = lambda *_: None
    reply = await front.http.post("/v1/completions", json=completion())
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    metrics = (await front.http.get("/metrics")).text
    assert 'baton_requests_total{outcome="failed",phase="queued"} 0.0' in metrics
    assert 'baton_requests_total{outcome="rejected",phase="queued"} 1.0' in metrics
