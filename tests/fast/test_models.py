"""Several models behind one router, over scripted engines."""

import asyncio

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.client import Client
from baton.router.fleet import connections
from baton.v1.types_pb2 import Fingerprint
from harness.scripted import FINGERPRINT, MODEL, Script, expected_pooled, expected_tokens
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough

SMALL, EMBEDDER = "distilbert/distilgpt2", "intfloat/e5-small-v2"


def script_of(model, max_model_len, **fields):
    fingerprint = Fingerprint()
    fingerprint.CopyFrom(FINGERPRINT)
    fingerprint.model, fingerprint.max_model_len = model, max_model_len
    return Script(fingerprint=fingerprint, **fields)


async def add_small(stack, flags=("--served-model-name=small",), **fields):
    return await stack.add_worker("generation", script_of(SMALL, 1024, flags=flags, **fields), model=SMALL)


async def add_embedder(stack, **fields):
    script = script_of(EMBEDDER, 512, pooling_tasks=("embed", "token_embed"), can_pin=False, **fields)
    return await stack.add_worker("generation", script, model=EMBEDDER)


async def names(front):
    return [card["id"] for card in (await front.http.get("/v1/models")).json()["data"]]


@pytest.fixture(scope="module")
async def application(redis):
    async with Stack(redis.url) as stack:
        await stack.add_worker("generation")
        await add_small(stack)
        await add_embedder(stack)
        yield await stack.add_router(), stack.workers


async def test_model_picks_the_pool_and_may_be_left_out_for_the_first_of_its_kind(application):
    front, _ = application
    assert sorted(await names(front)) == sorted([MODEL, "small", EMBEDDER])
    for path, body, model, worker in (
        ("/v1/completions", completion(), MODEL, "generation-0"),
        ("/v1/completions", completion(model="small"), "small", "generation-1"),
        ("/v1/embeddings", {"input": PROMPT}, EMBEDDER, "generation-2"),
    ):
        reply = await front.http.post(path, json=body)
        record = (await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")).json()
        assert (reply.json()["model"], record["model"], record["generation_workers"]) == (model, model, [worker])
    tokens = [
        await front.http.post("/tokenize", json={"model": model, "prompt": "Hello"}) for model in ("small", EMBEDDER)
    ]
    assert [each.json()["tokens"] for each in tokens] == [[15496], [101, 7592, 102]]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", completion(model="other"), 404, "`other` does not exist"),
        ("/v1/embeddings", {"model": "other", "input": "a"}, 404, "`other` does not exist"),
        ("/v1/completions", completion(model=EMBEDDER), 400, "does not serve /v1/completions"),
        ("/v1/embeddings", {"model": "small", "input": "a"}, 400, "does not serve /v1/embeddings"),
        ("/classify", {"input": "a"}, 404, "no model here serves /classify"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "--max-inputs"),
        ("/v1/embeddings", {"input": "a " * 400_000, "truncate_prompt_tokens": 5}, 400, "--max-text-tokens"),
        ("/rerank", {"query": "a" * 10_000, "documents": ["b"] * 1000}, 413, "--max-text-size"),
        ("/v1/embeddings", {"input": "a " * 600}, 400, "512"),
        ("/v1/embeddings", {"input": [10**6]}, 400, "vocabulary"),
        ("/v1/embeddings", {"input": []}, 400, "at least one"),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}, 400, "Matryoshka"),
        ("/v1/embeddings", {"input": "a", "priority": 2**63}, 400, "priority"),
        ("/v1/embeddings", {"input": "a", "model": 5}, 400, "model"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_call_that_no_model_can_serve_is_told_why(application, path, body, status, cause):
    reply = await application[0].http.post(path, json=body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text


async def test_grpc_follows(application):
    with Client(application[0].grpc_address) as client:
        info = await asyncio.to_thread(client.model_info, "small")
        assert (info.max_model_len, set(info.models)) == (1024, {MODEL, "small", EMBEDDER})
        assert (await asyncio.to_thread(client.complete, PROMPT, model="small")).model == "small"
        reply = await asyncio.to_thread(client.embed, ["Hello", "Hello"])
        assert [list(each.values) for each in reply.embeddings] == [expected_pooled([101, 7592, 102])] * 2
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await asyncio.to_thread(client.model_info, "other")


async def test_vllms_series_count_each_choice_once_by_model_and_workers_are_discoverable(application):
    front, _ = application

    async def values():
        families = list(text_string_to_metric_families((await front.http.get("/metrics")).text))
        assert len({family.name for family in families}) == len(families)
        samples = (each for family in families for each in family.samples if each.labels.get("model_name") == "small")
        return {(each.name, each.labels.get("finished_reason")): each.value for each in samples}

    before = await values()
    await front.http.post("/v1/completions", json=completion(5, model="small", n=2))
    added = {
        " ".join(filter(None, key)).removeprefix("vllm:"): value - before[key]
        for key, value in (await values()).items()
    }
    expected = {
        "request_success_total length": 2,
        "request_success_total stop": 0,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prompt_tokens_sum": 2 * len(PROMPT),
        "request_generation_tokens_sum": 10,
        "request_params_n_sum": 2,
        "generation_tokens_total": 10,
    }
    assert {name: added[name] for name in expected} == expected
    assert 0 < added["time_to_first_token_seconds_sum"] < added["e2e_request_latency_seconds_sum"]
    assert "baton_time_to_first_token_seconds_created" in (await front.http.get("/metrics")).text

    targets = {each["labels"]["model"]: each["targets"] for each in (await front.http.get("/admin/targets")).json()}
    assert f'model="{SMALL}"' in (await front.http.get(f"http://{targets['small'][0]}/metrics")).text


async def test_a_full_model_blocks_no_other(stack):
    await stack.add_worker("generation", Script(max_streams=1))
    await add_small(stack)
    front = await stack.add_router(max_queued=1)
    async with front.stream(completion(10**5)):
        waiting = asyncio.create_task(front.http.post("/v1/completions", json=completion()))
        await until(lambda: front.router.queued)
        assert (await front.http.post("/v1/completions", json=completion())).status_code == 429
        reply = await front.http.post("/v1/completions", json=completion(model="small"))
        assert reply.json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 8)
    assert (await waiting).status_code == 200


async def test_models_come_and_go_and_stand_in_for_one_that_nobody_asked_for(stack, monkeypatch):
    monkeypatch.setattr(connections, "_FORGET_SECONDS", 0)
    small = await add_small(stack)
    front = await stack.add_router(is_model_implied=True, no_worker_seconds=0.1)
    assert await names(front) == ["small"]
    assert (await front.http.post("/v1/completions", json=completion())).json()["model"] == "small"
    await stack.add_worker("generation")
    small.worker.host.drain()
    await until(lambda: [pool.name for pool in front.router.pools] == [MODEL])
    assert (await front.http.post("/v1/completions", json=completion(model="small"))).status_code == 404
    assert (await front.http.post("/v1/completions", json=completion())).json()["model"] == MODEL


async def test_a_worker_cannot_make_a_router_run_code(stack):
    await stack.add_worker("generation")
    front = await stack.add_router()
    await add_small(stack, flags=("--trust-remote-code",))
    await until(lambda: any(pool.problem for pool in front.router.pools))
    (_, refused) = (await front.http.get("/admin/cluster")).json()["workers"]
    assert "--trust-remote-code from a worker only with --worker-flags any" in refused["refused"]
    assert (await front.http.post("/v1/completions", json=completion(model=SMALL))).status_code == 503
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 200


async def test_a_batch_is_spread_returns_in_order_and_outlives_a_worker(stack):
    doomed, other = [
        await add_embedder(stack, max_streams=4, step_seconds=0.01, prefill_tokens_per_step=2) for _ in range(2)
    ]
    front = await stack.add_router(max_queued=2)
    inputs = [[1000 + index, 2000] for index in range(300)]
    batch = asyncio.create_task(front.http.post("/v1/embeddings", json={"input": inputs}))
    await until(lambda: min(doomed.engine.submitted, other.engine.submitted) > 20)
    assert (await front.http.post("/v1/embeddings", json={"input": [[1000, 3000]]})).status_code == 200
    assert not batch.done()
    await until(lambda: doomed.engine.jobs)
    doomed.engine.crash()
    assert [each["embedding"] for each in (await batch).json()["data"]] == list(map(expected_pooled, inputs))
    assert front.router.telemetry.recoveries
