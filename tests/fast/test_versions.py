"""Two versions of a model behind the same routers, as in a rolling update."""

import asyncio

import msgspec
import pytest

from baton.common.traffic import Traffic
from baton.router.fleet import connections
from baton.router.front import version_test
from harness.scripted import MODEL, Script, expected_tokens
from tests.fast.test_models import EMBEDDER, SMALL, add_embedder, add_small, script_of
from tests.support.stack import PROMPT, completion, until

pytestmark = pytest.mark.thorough

SAME_NAME = (f"--served-model-name={MODEL}", "--max-model-len=1024")
SEEDED = ("--seed=1", "--max-model-len=131072")
HELLO = {MODEL: [19556], SMALL: [15496]}  # each one's tokens


@pytest.fixture(autouse=True)
def forgetting_at_once(monkeypatch):
    monkeypatch.setattr(connections, "_FORGET_SECONDS", 0)


def retrained(**fields) -> Script:
    script = script_of(MODEL, Script().fingerprint.max_model_len, **fields)
    script.fingerprint.revision = "other weights"
    return script


async def add_successor(stack, flags=(*SAME_NAME, "--chat-template={{ messages[0].content }}"), rollout="new"):
    """Another model with another tokenizer."""
    script = script_of(SMALL, 1024, flags=flags)
    return await stack.add_worker("generation", script, model=SMALL, rollout=rollout, vllm_args=flags)


async def versions(front) -> list[dict]:
    return (await front.http.get("/admin/cluster")).json()["versions"]


async def until_serving(front, count):
    await until(lambda: sum(bool(pool.available_workers) for pool in front.router.pools) == count)


async def record_of(front, reply) -> dict:
    assert reply.is_success, reply.text
    return (await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")).json()


async def worker_for(front, body, path="/v1/completions") -> str:
    (worker,) = (await record_of(front, await front.http.post(path, json=body)))["generation_workers"]
    return worker


async def is_ready(front, running) -> bool:
    """As the chart's readiness probe asks."""
    return (await front.http.get(f"http://127.0.0.1:{running.worker.settings.http_port}/ready")).is_success


class Director:
    """Plays the part of `baton up`."""

    def __init__(self, folder):
        self.file = folder / "traffic"

    async def tell(self, front, **fields):
        self.file.write_bytes(msgspec.json.encode(traffic := Traffic(**fields)))
        await until(lambda: front.router.pools.traffic == traffic)


@pytest.fixture
def director(tmp_path):
    return Director(tmp_path)


async def test_each_request_has_one_versions_tokenizer_and_names_it_everywhere(stack):
    await stack.add_worker("generation")
    front = await stack.add_router()
    await add_successor(stack)
    await until_serving(front, 2)
    sources = {each["version"]: each["source"] for each in await versions(front)}
    seen = []
    for user in map(str, range(12)):
        reply = await front.http.post("/v1/completions", json=completion(prompt="Hello", model=MODEL, user=user))
        record, answer = await record_of(front, reply), reply.json()
        seen.append(source := sources[version := record["model_version"]])
        assert answer["system_fingerprint"].endswith(f"-{version}")
        assert (answer["model"], answer["choices"][0]["prompt_token_ids"]) == (MODEL, HELLO[source])
        assert record["generation_workers"] == [f"generation-{int(source == SMALL)}"]
    assert set(seen) == {MODEL, SMALL}

    counts = {version: seen.count(source) for version, source in sources.items()}
    ledger = (await front.http.get("/admin/usage?group_by=model_version")).json()["data"]
    assert {row["model_version"]: row["requests"] for row in ledger} == counts
    metrics = (await front.http.get("/metrics")).text
    for each in await versions(front):
        assert (each["requests"], each["failed"], each["share"]) == (counts[each["version"]], 0, 0.5)
        count = each["requests"] + (each["source"] == SMALL)  # its test request
        assert 0 < each["first_token_seconds"]["p50"] <= each["first_token_seconds"]["p95"]
        assert f'_requests_total{{model="{MODEL}",outcome="finished",version="{each["version"]}"}} {count}' in metrics
    assert f'vllm:request_success_total{{engine="0",finished_reason="length",model_name="{MODEL}"}} 13' in metrics


async def test_a_stream_stays_with_its_version_and_what_waits_starts_over_on_the_next(stack):
    old = await stack.add_worker("generation", Script(max_streams=1))
    front = await stack.add_router()
    async with front.stream(completion(600)) as (first, events):
        await anext(events)
        calls = [completion(prompt="Hello"), completion(prompt="Hello", stream=True)]
        keys = [{"Idempotency-Key": "key"}, {}]
        waiting = [
            asyncio.create_task(front.http.post("/v1/completions", json=body, headers=headers))
            for body, headers in zip(calls, keys, strict=True)
        ]
        await until(lambda: front.router.queued == 2)
        old.engine.script.step_seconds = 0.5
        await add_successor(stack)
        await until_serving(front, 2)
        old.worker.host.drain()
        for reply in await asyncio.gather(*waiting):
            assert f'"prompt_token_ids":{HELLO[SMALL]}' in reply.text
            assert (await record_of(front, reply))["generation_workers"] == ["generation-1"]
        old.engine.script.step_seconds = 0.001
        assert [event async for event in events][-2].data["choices"][0]["finish_reason"] == "length"
    record = await record_of(front, first)
    assert (record["state"], record["generation_workers"]) == ("finished", ["generation-0"])
    assert 'outcome="failed",version' not in (await front.http.get("/metrics")).text


async def test_a_worker_that_comes_back_with_other_weights_is_a_new_version(stack):
    old = await stack.add_worker("generation")
    front = await stack.add_router()
    whole = asyncio.create_task(front.http.post("/v1/completions", json=completion(1000)))
    async with front.stream(completion(10**5)) as (reply, events):
        await anext(events)
        await until(lambda: len(old.engine.jobs) == 2)
        await asyncio.sleep(0.6)  # so that the ledger has some of both
        before = (await record_of(front, reply))["model_version"]
        old.engine.crash()
        await until(old.life.done)
        new = await stack.add_worker("generation", retrained(step_seconds=1e-4), port=old.worker.settings.port)
        assert "has been replaced" in str([event async for event in events][-2:])
    record = await record_of(front, await whole)
    assert (record["output_tokens"], record["generation_workers"][-1]) == (1000, "generation-1")
    assert not new.life.done()
    rows = (await front.http.get("/admin/usage?group_by=model_version")).json()["data"]
    assert {row["model_version"]: row["requests"] for row in rows} == {before: 1, record["model_version"]: 1}


async def test_a_worker_must_still_agree_with_those_of_its_own_version(stack):
    await stack.add_worker("generation")
    script = script_of(MODEL, Script().fingerprint.max_model_len)
    script.fingerprint.kv_dtype = "fp8"
    other = await stack.add_worker("generation", script)
    await until(other.life.done)
    assert "kv_dtype is 'fp8'" in str(other.life.exception())


async def test_a_stored_request_goes_on_with_its_version_or_not_at_all(stack, director):
    old = await stack.add_worker("generation", lineage="chat")
    front = await stack.add_router(lineage="chat", traffic_file=str(director.file), resume_grace_seconds=0)
    finished = {"json": completion(), "headers": {"Idempotency-Key": "finished"}}
    answer = (await front.http.post("/v1/completions", **finished)).json()

    async def resume(last_id):
        async with front.stream(completion(10**5), idempotency_key="long", last_event_id=last_id) as (reply, events):
            return (await anext(events)).id if reply.is_success else reply.status_code

    last_id = await resume("")
    await stack.add_worker("generation", retrained(flags=SEEDED), lineage="chat", rollout="new")
    await until_serving(front, 2)
    await director.tell(front, shares={"chat": {"new": 1}})
    assert await worker_for(front, completion()) == "generation-1"
    last_id = await resume(str(last_id))
    assert stack.workers[1].engine.submitted == 2  # that one, and the test request

    await director.tell(front)
    old.worker.host.drain()
    await until(lambda: len(front.router.pools.offered) == 1)
    front.router.pools.offered[0].siblings.clear()  # as in a router that never knew the old version
    assert await resume(str(last_id)) == 410
    assert (await front.http.post("/v1/completions", **finished)).json()["system_fingerprint"][-8:] == (
        answer["system_fingerprint"][-8:]
    )


async def test_a_canary_gets_its_share_and_whole_conversations(stack, director):
    await stack.add_worker("generation", lineage="chat")
    front = await stack.add_router(lineage="chat", traffic_file=str(director.file))
    await director.tell(front, shares={"chat": {"": 1}})
    await stack.add_worker("generation", retrained(flags=SEEDED), lineage="chat", rollout="new")
    await until_serving(front, 2)

    async def on_canary(*later):
        def chat(number):
            messages = [{"role": "user", "content": f"Question {number}"}, *later]
            return worker_for(front, {"messages": messages, "max_tokens": 1}, "/v1/chat/completions")

        return {number for number in range(40) if await chat(number) == "generation-1"}

    assert not await on_canary()
    await director.tell(front, shares={"chat": {"": 75, "new": 25}})
    few = await on_canary()
    assert 4 <= len(few) <= 16
    assert await on_canary({"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}) == few

    await director.tell(front, shares={"chat": {"": 40, "new": 60}})
    assert few < (many := await on_canary())
    for number in range(6):
        body = {"input": f"Question {number}", "max_output_tokens": 1}
        for turn in range(2):
            reply = await front.http.post("/v1/responses", json=body)
            assert (await record_of(front, reply))["generation_workers"] == [f"generation-{int(number in many)}"]
            body |= {"input": f"Turn {turn}", "previous_response_id": reply.json()["id"]}


async def test_requests_wait_while_no_version_may_take_them(stack, director):
    old = await stack.add_worker("generation", lineage="chat")
    front = await stack.add_router(lineage="chat", traffic_file=str(director.file), max_queued=1)
    await director.tell(front, shares={"chat": {"": 0}})
    leaving = asyncio.create_task(worker_for(front, completion()))
    await until(lambda: front.router.queued)
    leaving.cancel()
    await until(lambda: not front.router.queued, 5)
    waiting = asyncio.create_task(worker_for(front, completion()))
    await until(lambda: front.router.queued)
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 429
    old.worker.host.drain()
    await old.life
    assert (await front.http.get("/health")).is_success
    await stack.add_worker("generation", retrained(flags=SEEDED), lineage="chat", rollout="new")
    await until_serving(front, 1)
    assert not waiting.done()
    await director.tell(front, shares={"chat": {"": 0, "new": 1}})
    assert await waiting == "generation-1"


async def test_a_version_that_fails_its_test_request_gets_no_other_and_is_never_ready(stack):
    old = await stack.add_worker("generation")
    front = await stack.add_router()
    broken = await add_successor(stack, SAME_NAME)  # it has no chat template
    await until(lambda: any(pool.problem for pool in front.router.pools))
    (_, refused) = (await front.http.get("/admin/cluster")).json()["workers"]
    assert "failed its test request" in refused["refused"] and "chat template" in refused["refused"]
    assert {await worker_for(front, completion()) for _ in range(10)} == {"generation-0"}
    assert [await is_ready(front, each) for each in (old, broken)] == [True, False]

    front.stop.set()
    await front.life
    mended = await add_successor(stack, rollout="mended")
    assert [await is_ready(front, each) for each in (old, mended)] == [True, False]  # without a router
    front = await stack.add_router(min_workers=1)
    await until(lambda: mended.worker.host.is_accepted)
    assert [await is_ready(front, each) for each in (old, broken, mended)] == [True, False, True]


async def test_a_refused_worker_does_not_become_ready_by_falling_asleep(stack):
    await stack.add_worker("generation")
    front = await stack.add_router()
    refused = await stack.add_worker("generation", Script(log_version=0))
    await until(lambda: front.router.pool.fleet.refusals)
    refused.worker.host.sleep()
    await until(lambda: front.router.pool.fleet.resting)
    fitting = await stack.add_worker("generation")
    await until(lambda: fitting.worker.host.is_accepted)
    assert not await is_ready(front, refused)


async def test_a_router_that_starts_during_a_rollout_tests_its_own_model_too(stack, monkeypatch):
    monkeypatch.setattr(version_test, "RETRY_SECONDS", 0.2)
    old = await stack.add_worker("generation", retrained(flags=SEEDED), rollout="old", vllm_args=SEEDED)
    old.worker.host.is_accepted = True  # by a router that has gone
    new = await stack.add_worker("generation", Script(refuses=True))
    front = await stack.add_router(min_workers=1, max_retries=0)
    await until(lambda: front.router.pool.problem)
    assert {await worker_for(front, completion()) for _ in range(10)} == {"generation-0"}
    assert not await is_ready(front, new)
    new.engine.script.refuses = False
    await until(lambda: new.worker.host.is_accepted)


async def test_the_last_workers_of_a_version_outstay_the_drain_and_finish_a_hand_off(stack):
    """Both roles get SIGTERM together, as their Deployments roll at the same time."""
    slow = Script(step_seconds=0.05, prefill_tokens_per_step=1)
    old = [await stack.add_worker(role, slow, drain_seconds=1) for role in ("context", "generation")]
    front = await stack.add_router(disaggregate="always")
    prompt = list(range(2000, 2400))

    async def read(body):
        async with front.stream(body) as (_, events):
            return [token async for event in events if event.data for token in event.data["choices"][0]["token_ids"]]

    decoding = asyncio.create_task(read(completion(600)))
    await until(lambda: old[1].engine.jobs)
    prefilling = asyncio.create_task(read(completion(prompt=prompt)))
    await until(lambda: old[0].engine.jobs)
    await add_successor(stack)
    await until_serving(front, 2)
    for each in old:
        each.worker.host.drain()
    await asyncio.sleep(1.2)
    assert {await worker_for(front, completion()) for _ in range(4)} == {"generation-2"}
    assert not (decoding.done() or prefilling.done())
    slow.step_seconds = 0.001
    assert [await decoding, await prefilling] == [expected_tokens(PROMPT, 600), expected_tokens(prompt, 8)]
    await until(lambda: all(each.life.done() for each in old), 3)


@pytest.mark.parametrize(("score", "is_nan"), [(0.5, False), (None, True)])
def test_a_rerankers_score_must_be_a_number(score, is_nan):
    assert version_test._has_nan({"results": [{"index": 0, "relevance_score": score}]}) is is_nan


async def test_an_embedder_is_replaced_without_a_failed_request(stack):
    await stack.add_worker("generation")
    old = await add_embedder(stack)
    front = await stack.add_router()
    script = script_of(EMBEDDER, 512, pooling_tasks=("embed", "token_embed"), can_pin=False)
    script.fingerprint.revision = "other weights"
    seen = []

    async def keep_asking():
        while not old.life.done():
            reply = await front.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": [PROMPT] * 3})
            seen.append(await record_of(front, reply))

    asking = asyncio.create_task(keep_asking())
    await until(lambda: seen)
    new = await stack.add_worker("generation", script, model=EMBEDDER)
    await until(lambda: new.worker.host.is_accepted)
    old.worker.host.drain()
    await asking
    served = {(record["model_version"], *record["generation_workers"]) for record in seen}
    assert sorted(workers for _, *workers in served) == [["generation-1"], ["generation-2"]]
    assert len({version for version, _ in served}) == 2


async def test_a_lineage_carries_the_routers_flags_its_adapters_and_the_default_to_another_name(stack):
    old = await stack.add_worker("generation", lineage="main")
    await add_small(stack)
    front = await stack.add_router(lineage="main", vllm_args=("--enable-lora",), no_worker_seconds=0.1)
    await front.http.post("/v1/load_lora_adapter", json={"lora_name": "sql", "lora_path": "/path"})
    script = retrained(flags=(*SEEDED, "--served-model-name=zebra"))
    new = await stack.add_worker("generation", script, lineage="main", rollout="new", vllm_args=script.flags)
    await until_serving(front, 3)
    old.worker.host.drain()
    await until(lambda: len(front.router.pools.offered) == 2)
    assert [await worker_for(front, completion(model=name)) for name in (None, "sql")] == ["generation-2"] * 2
    assert (await front.http.post("/v1/completions", json=completion(model=MODEL))).status_code == 404

    new.worker.host.drain()
    await until(lambda: not front.router.pools.offered[0].has_workers)
    await asyncio.sleep(0.6)
    assert [pool.name for pool in front.router.pools.offered] == ["zebra", "small"]


async def test_a_model_that_is_updated_to_anothers_source_does_not_get_its_adapters(stack, director):
    await stack.add_worker("generation", lineage="staging")
    script = retrained(flags=(*SEEDED, "--served-model-name=chat", "--enable-lora"))
    await stack.add_worker("generation", script, lineage="chat", rollout="new", vllm_args=script.flags)
    front = await stack.add_router(lineage="staging", traffic_file=str(director.file), vllm_args=("--enable-lora",))
    body = {"lora_name": "sql", "lora_path": "/path", "model": MODEL}
    assert (await front.http.post("/v1/load_lora_adapter", json=body)).is_success
    await front.router.pools.sync()
    assert {pool.name: len(pool.loaded_adapters) for pool in front.router.pools} == {MODEL: 1, "chat": 0}


async def test_calls_without_a_model_leave_one_that_was_scaled_to_nothing(stack, director):
    blue = await stack.add_worker("generation", Script(max_streams=1), lineage="blue")
    await add_small(stack)
    front = await stack.add_router(lineage="blue", traffic_file=str(director.file))
    async with front.stream(completion(10**5)):
        waiting = asyncio.create_task(worker_for(front, completion()))
        await until(lambda: front.router.queued)
        await director.tell(front, removed=["blue"])
        blue.worker.host.drain()
        assert [await waiting, await worker_for(front, completion())] == ["generation-1"] * 2
    assert (await front.http.post("/v1/completions", json=completion(model=MODEL))).status_code == 404


async def test_a_flex_stream_ends_on_the_last_worker_of_its_version(stack):
    old = await stack.add_worker("generation", Script(step_seconds=0.5))
    front = await stack.add_router()
    async with front.stream(completion(600, service_tier="flex")) as (reply, events):
        await anext(events)
        await add_successor(stack)
        await until_serving(front, 2)
        old.worker.host.drain()
        await until_serving(front, 1)
        old.engine.script.step_seconds = 0.001
        assert [event async for event in events][-2].data["choices"][0]["finish_reason"] == "length"
    assert (await record_of(front, reply))["generation_workers"] == ["generation-0"]
