"""The HTTP front: routes, records, cancelling, keys and the life of a router."""

import asyncio
import gc

import pytest

from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.v1.types_pb2 import Fingerprint
from harness.events import token_ids
from harness.scripted import Script, expected_tokens
from tests.support.stack import PROMPT, Stack, completion, until

ENDLESS = 100_000


async def test_each_prompt_and_choice_gets_its_own_text_in_order(front):
    prompts = [PROMPT, [2000], [3000, 3001]]
    reply = (await front.http.post("/v1/completions", json=completion(prompt=prompts, n=2))).json()
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    expected = [expected_tokens(prompt, 8, choice) for prompt in prompts for choice in range(2)]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected


async def test_two_requests_with_one_client_chosen_id_stay_apart(front):
    async def ask(prompt):
        body = completion(30, prompt=prompt, request_id="same")
        return await front.http.post("/v1/completions", json=body, headers={"X-Request-Id": "same"})

    replies = await asyncio.gather(ask([2000]), ask([3000]))
    assert [each.json()["choices"][0]["token_ids"] for each in replies] == [
        expected_tokens([t], 30) for t in (2000, 3000)
    ]
    assert len({each.headers["X-Request-Id"] for each in replies} - {"same"}) == 2


async def test_a_record_tells_the_story_without_the_prompt(handing_off):
    reply = await handing_off.http.post("/v1/completions", json=completion(prompt="a secret"))
    record = await handing_off.http.get(f"/v1/requests/{reply.headers['X-Request-Id']}")
    assert "secret" not in record.text
    assert record.json().items() >= {"state": "finished", "prompt_tokens": 2, "transferred_tokens": 2}.items()
    assert record.json()["timings"]["first_token_seconds"] > 0


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("is_handed_off", [True, False])
async def test_a_disconnect_stops_the_work(front, handing_off, shared_stack, stream, is_handed_off):
    front, decoders = (handing_off, shared_stack.workers[1:]) if is_handed_off else (front, shared_stack.workers)
    asking = asyncio.create_task(front.http.post("/v1/completions", json=completion(ENDLESS, stream=stream)))
    await until(lambda: any(each.engine.jobs for each in decoders))
    (request_id,) = front.router.requests.live
    asking.cancel()
    await shared_stack.wait_until_idle()
    assert (await front.http.get(f"/v1/requests/{request_id}")).json()["state"] == "cancelled"


async def test_any_router_can_cancel_a_request(front, shared_stack):
    other = await shared_stack.add_router()
    async with front.stream(completion(ENDLESS)) as (reply, events):
        await asyncio.sleep(0.6)  # the record and the routers' heartbeats reach Redis
        assert (await other.http.post(f"/v1/requests/{reply.headers['X-Request-Id']}/cancel")).status_code == 202
        *_, error, _ = [event async for event in events]
    assert error.data["error"]["code"] == 499
    await shared_stack.wait_until_idle()


@pytest.mark.parametrize(
    "route",
    ["POST /v1/embeddings", "POST /sleep", "POST /collective_rpc", "POST /scale_elastic_ep", "GET /server_info",
     "POST /reset_prefix_cache", "POST /inference/v1/generate", "POST /invocations", "GET /tokenizer_info",
     "GET /v1/completions", "GET /v1/requests/req_0", "GET /v1/requests/*"],
)  # fmt: skip
async def test_other_routes_are_404(front, route):
    reply = await front.http.request(*route.split())
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, 404)
    assert reply.headers["X-Request-Id"].startswith("req_")


async def test_a_failure_in_metrics_fails_no_request(front, monkeypatch):
    for name in ("first_token", "token_gap", "output_tokens", "prompt_tokens", "placements", "requests"):
        monkeypatch.setattr(front.router.metrics, name, None)
    reply = await front.http.post("/v1/completions", json=completion())
    assert reply.json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 8)


async def test_each_scrape_counts_every_token_once(stack):
    front = await stack.start(disaggregate="always")
    for total in (8, 16):
        await front.http.post("/v1/completions", json=completion(8))
        assert f"baton_output_tokens_total {total}.0" in (await front.http.get("/metrics")).text


async def test_a_slow_reader_holds_up_nobody(front, shared_stack):
    async with front.stream(completion(300)) as (_, events):
        assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
        await shared_stack.wait_until_idle()
        assert token_ids([event async for event in events]) == expected_tokens(PROMPT, 300)


async def test_until_ready_every_route_but_the_probes_is_503(stack):
    front = await stack.add_router(wait=False)
    for path in ("/v1/models", "/admin/cluster", "/health"):
        reply = await front.http.get(path)
        assert reply.status_code == 503
        assert "0 of 1 workers" in reply.text
    assert [(await front.http.get(path)).status_code for path in ("/live", "/metrics")] == [200, 200]
    await stack.add_worker("generation")
    await until(lambda: not front.router.why_unhealthy())
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 200


async def test_without_workers_a_stream_ends_in_an_error_and_a_request_in_503(stack):
    worker = await stack.add_worker("generation")
    front = await stack.add_router(no_worker_seconds=0.1)
    async with front.stream(completion(ENDLESS)) as (_, events):
        await anext(events)
        worker.engine.crash()
        *_, error, done = [event async for event in events]
    assert (error.data["error"]["code"], done.data) == (503, None)
    reply = await front.http.post("/v1/completions", json=completion(stream=True))
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
    assert (await front.http.get("/health")).status_code == 503


async def test_past_the_queues_bound_a_stream_gets_429(stack):
    worker = await stack.add_worker("generation", Script(max_streams=1))
    front = await stack.add_router(max_queued=0)
    async with front.stream(completion(ENDLESS)) as (_, events):
        await anext(events)
        reply = await front.http.post("/v1/completions", json=completion(stream=True))
    assert (reply.status_code, reply.headers["Retry-After"], worker.engine.submitted) == (429, "1", 1)


async def test_a_draining_router_finishes_its_streams(stack):
    front = await stack.start()
    async with front.stream(completion(300)) as (_, events):
        front.stop.set()
        await until(lambda: front.router.is_draining)
        assert (await front.http.get("/health")).status_code == 503
        assert token_ids([event async for event in events]) == expected_tokens(PROMPT, 300)
    await asyncio.wait_for(front.life, 10)


async def test_an_incompatible_worker_is_refused_at_registration(stack):
    await stack.add_worker("context", Script(fingerprint=Fingerprint(dtype="float32")))
    await asyncio.sleep(1.1)
    other = await stack.add_worker("generation", Script(fingerprint=Fingerprint(dtype="bfloat16")))
    with pytest.raises(StartError, match="dtype is 'bfloat16', not 'float32'"):
        await asyncio.wait_for(other.life, 10)


async def test_keys_guard_routes_and_records(stack):
    front = await stack.start(api_key=("ann", "bob"), admin_key="root")

    async def status(path, key):
        return (await front.http.get(path, headers={"Authorization": f"Bearer {key}"} if key else {})).status_code

    reply = await front.http.post(
        "/v1/responses", json={"input": "Hi", "max_output_tokens": 4}, headers={"x-api-key": "ann"}
    )
    keys = (None, "wrong", "ann", "bob", "root")
    expected = {
        "/health": [200, 200, 200, 200, 200],
        "/metrics": [200, 200, 200, 200, 200],
        "/v1/models": [401, 401, 200, 200, 200],
        "/admin/cluster": [401, 401, 403, 403, 200],
        f"/v1/requests/{reply.headers['X-Request-Id']}": [401, 401, 200, 404, 200],
        f"/v1/responses/{reply.json()['id']}": [401, 401, 200, 404, 404],
    }
    assert {path: [await status(path, key) for key in keys] for path in expected} == expected
    assert (await front.http.post("/tokenize", json={"prompt": "Hi"})).status_code == 401


async def test_workers_refuse_a_router_without_their_token(redis, caplog):
    async with Stack(redis.url, worker_token="right") as stack:
        front = await stack.start(disaggregate="always")  # so that the workers call each other too
        assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
        stranger = await stack.add_router(wait=False, worker_token="wrong")
        await until(lambda: "refuses this router's --worker-token" in caplog.text)
        assert not stranger.router.pool.fleet.usable


async def test_calling_an_absent_worker_again_and_again_leaves_no_task_behind(stack, caplog):
    await stack.add_router(wait=False, workers=(f"127.0.0.1:{free_ports(1)[0]}",))
    await asyncio.sleep(0.7)
    gc.collect()
    assert "destroyed but it is pending" not in caplog.text
