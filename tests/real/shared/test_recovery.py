"""Real processes die, freeze and drain in the middle of real requests."""

import contextlib
import itertools
import operator
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from baton.common.network import free_ports
from baton.scheduling.cache_shape import CPU_BLOCK_SIZE as BLOCK
from harness.events import token_ids
from harness.programs import ProgramFailed, run
from harness.requests import PENALTIES, SEEDED, WEATHER, chat, complete, random_tokens
from tests.support.answers import comparable, joined, plain

LONG = {"max_tokens": 70, "ignore_eos": True, "return_token_ids": True}
COUNTING = ", ".join(map(str, range(5, 22)))
LONG_TOOL = {"type": "function", "function": WEATHER["function"] | {"parameters": {"const": {"numbers": COUNTING}}}}
REQUESTS = [
    complete(**LONG, **SEEDED, **PENALTIES, logprobs=2),
    complete(random_tokens(120, 0), **LONG, **SEEDED, n=3),
    complete(**LONG, logit_bias={2: 100}, min_tokens=60) | {"ignore_eos": False},
    complete(**SEEDED, structured_outputs={"regex": "([0-9]{3}🦄){10}"}, max_tokens=100),
    complete(structured_outputs={"choice": [f"a b c {COUNTING}!"]}, stop=[COUNTING], max_tokens=100),  # all held back
    chat("Count", tools=[LONG_TOOL], tool_choice={"type": "function", "function": {"name": "weather"}}, max_tokens=99),
]


@pytest.fixture(scope="module")
def undisturbed(shared_handing_off):
    shared_handing_off.wait_until_whole()
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return [comparable(joined(events)) for events in pool.map(shared_handing_off.events, REQUESTS)]


def disturb(cluster, undisturbed, fault):
    """Causes the fault once every request is being decoded, and returns their records."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(cluster.stream(body)) for body in REQUESTS]

        def records():
            return [cluster.record(reply) for reply, _ in streams]

        cluster.wait_until(lambda: all(each["output_tokens"] > 8 for each in records()), "all are decoding")
        fault()
        assert [plain(joined(list(events))) for _, events in streams] == undisturbed
        return records()


def test_streams_that_are_placed_by_default_outlive_their_worker(cluster, undisturbed):
    busiest = {}

    def fault():
        busiest.update(max(cluster.workers().values(), key=lambda each: each["running"]))
        cluster.signal(busiest["id"], signal.SIGKILL)

    records = disturb(cluster, undisturbed, fault)
    assert busiest["id"] in {worker for each in records for worker in each["generation_workers"][:-1]}


def test_streams_outlive_every_generation_worker(handing_off, undisturbed):
    engine = handing_off.engine("generation-0")

    def fault():
        handing_off.signal("generation-1", signal.SIGKILL, engine=True)
        handing_off.signal("generation-0", signal.SIGKILL)

    (before,) = handing_off.get("/admin/usage?group_by=")["data"]
    records = disturb(handing_off, undisturbed, fault)
    assert {record["generation_workers"][-1] for record in records} == {"context-0"}
    (after,) = handing_off.get("/admin/usage?group_by=")["data"]
    assert [after[name] - before[name] for name in after] == [
        len(records),
        *(sum(record[name] for record in records) for name in ("prompt_tokens", "cached_tokens", "output_tokens")),
    ]
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE
    handing_off.wait_until_whole()
    record = handing_off.record(handing_off.post(complete()))
    assert (record["placement"], record["recomputed_tokens"]) == ("disaggregated", 0)


@pytest.mark.parametrize("engine", [False, True], ids=["service", "engine"])
def test_streams_leave_a_frozen_worker_by_way_of_the_context_worker(handing_off, undisturbed, engine):
    frozen = {}

    def fault():
        frozen.update(max((each for each in handing_off.workers().values()), key=lambda each: each["running"]))
        handing_off.signal(frozen["id"], signal.SIGSTOP, engine=engine)

    try:
        moved = [each for each in disturb(handing_off, undisturbed, fault) if len(each["generation_workers"]) == 2]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(frozen["pid"], signal.SIGCONT)
    assert moved
    for record in moved:
        assert [step["worker"] for step in record["timeline"] if step["state"] == "prefilling"] == ["context-0"] * 2
    handing_off.wait_until_whole()
    assert (handing_off.workers()[frozen["id"]]["pid"] != frozen["pid"]) == engine
    handing_off.wait_until_nothing_is_held()


def test_two_prompts_that_go_on_well_outlive_one_loss_after_another(handing_off):
    body = complete([random_tokens(20, seed) for seed in (1, 2)], **LONG) | {"max_tokens": 110}
    whole = []

    def lengths():
        return [len(token_ids(whole, index)) for index in (0, 1)]

    def read_until_each_has_gone_on_well():
        """One prompt can be far behind the other, and is refused if a second loss comes within 16 of its tokens."""
        made = handing_off.record(reply)["output_tokens"]
        while sum(lengths()) < made:
            whole.append(next(events))
        marks = [min(length + 20, 110) for length in lengths()]
        while any(map(operator.lt, lengths(), marks)):
            whole.append(next(events))

    with handing_off.stream(body) as (reply, events):
        for lost in (["generation-0", "generation-1"], ["context-0"]):
            read_until_each_has_gone_on_well()
            with contextlib.ExitStack() as frozen:  # lost to the router as by a kill, but with no restart to wait for
                for name in lost:
                    frozen.callback(os.kill, handing_off.workers()[name]["pid"], signal.SIGCONT)
                    handing_off.signal(name, signal.SIGSTOP)
                handing_off.wait_until(
                    lambda lost=lost: all(handing_off.workers()[name]["state"] == "dead" for name in lost),
                    "they are lost",
                )
        whole += events
    assert lengths() == [110, 110], whole[-2:]
    assert "context-0" in handing_off.record(reply)["generation_workers"][:-1]


def test_a_draining_worker_passes_its_streams_on_and_exits(handing_off, undisturbed):
    before = handing_off.workers()

    def fault():
        busiest = max(handing_off.workers().values(), key=lambda each: each["running"])
        handing_off.signal(busiest["id"], signal.SIGTERM)

    records = disturb(handing_off, undisturbed, fault)
    moved = [each for each in records if len(each["generation_workers"]) == 2]
    assert max(each["recomputed_tokens"] for each in moved) < 16, "their KV comes along"
    (drained,) = {each["generation_workers"][0] for each in records if len(each["generation_workers"]) == 2}
    handing_off.wait_until(
        lambda: f"{drained} exited (status 0)" in handing_off.server.log.read_text(), "it has exited", 30
    )
    handing_off.wait_until_whole()
    assert handing_off.workers()[drained]["pid"] != before[drained]["pid"]


def test_a_long_prefill_outlives_its_worker_which_comes_back_warm_from_the_disk(handing_off, kv_folder):
    body = complete(random_tokens(28 * BLOCK + 4), **SEEDED, max_tokens=5)

    def post_and_store(tokens, blocks):
        earlier = set(kv_folder.rglob("*.bin"))
        reply = handing_off.post(body | {"prompt": body["prompt"][:tokens], "cache_salt": "undisturbed"})
        handing_off.wait_until(
            lambda: len(set(kv_folder.rglob("*.bin")) - earlier) == blocks, "its blocks are on disk", 10
        )
        return reply, set(kv_folder.rglob("*.bin")) - earlier

    post_and_store(27 * BLOCK + 4, 27)
    expected, (last_block,) = post_and_store(28 * BLOCK + 4, 1)
    assert len(handing_off.record(expected)["timeline"]) == 5
    with handing_off.stream(body) as (reply, events):
        handing_off.wait_until(lambda: handing_off.workers()["context-0"]["running"], "the prefill has begun")
        handing_off.signal("context-0", signal.SIGKILL)
        assert joined(list(events))[0]["text"] == expected.json()["choices"][0]["text"]
    assert handing_off.record(reply)["placement_reason"] == "no_context_worker"

    handing_off.wait_until_whole()
    with last_block.open("r+b") as file:
        file.write(b"damaged")
    handing_off.wait_until(
        lambda: handing_off.workers()["context-0"]["kv_tiers"]["disk"]["used_bytes"], "it has looked", 10
    )
    again = handing_off.post(body | {"cache_salt": "undisturbed"})
    record = handing_off.record(again)
    assert again.json()["choices"] == expected.json()["choices"]
    assert record["cached_tokens"] == record["restored_tokens"] + record["pulled_tokens"] >= 27 * BLOCK


def test_a_handle_whose_holder_dies_is_recomputed(handing_off):
    body = complete(random_tokens(200), **SEEDED)
    expected = handing_off.post(body | {"cache_salt": "undisturbed"}).json()["choices"][0]["text"]
    workers = handing_off.workers()
    engines = [handing_off.engine(f"generation-{index}") for index in (0, 1)]
    with handing_off.stream(body) as (reply, events):
        for engine in engines:  # so that the blocks are still unread
            engine.suspend()
        try:
            first = next(events)
            holder = psutil.Process(workers["context-0"]["pid"])
            doomed = [holder, handing_off.engine("context-0")]
            holder.kill()
            psutil.wait_procs(doomed, 1)
        finally:
            for engine in engines:
                engine.resume()
        assert joined([first, *events])[0]["text"] == expected
    assert handing_off.record(reply)["recomputed_tokens"] > 0
    handing_off.wait_until_whole()
    handing_off.wait_until_nothing_is_held(10)


def test_a_request_resumes_on_another_router(cluster, undisturbed):
    survivor, doomed = cluster.routers
    (pid,) = (each["pid"] for each in doomed.get("/admin/cluster")["routers"] if each["url"] == doomed.url)
    keys = [{"Idempotency-Key": uuid.uuid4().hex} for _ in REQUESTS]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(doomed.stream(body, **key)) for body, key in zip(REQUESTS, keys, strict=True)]
        before = [list(itertools.islice(events, 5)) for _, events in streams[:4]]  # the others resume from the start
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            list(streams[0][1])

    def resume(body, key, seen):
        with survivor.stream(body, **key, **{"Last-Event-ID": seen[-1].id} if seen else {}) as (_, events):
            whole = [*(seen or ()), *events]
        assert len({event.data["id"] for event in whole[:-1]}) == 1
        return plain(joined(whole))

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        assert list(pool.map(resume, REQUESTS, keys, [*before, None, None])) == undisturbed
    cluster.wait_until_nothing_is_held(10)


def test_serving_goes_on_while_redis_is_restarted(cluster):
    (redis,) = (process for process in cluster.processes() if "redis" in process.name())
    with cluster.stream(complete(**LONG)) as (_, events):
        redis.kill()
        assert len(token_ids(list(events))) == LONG["max_tokens"]
    cluster.wait_until(lambda: cluster.get("/admin/cluster")["redis"] == "up", "Redis is back")
    reply = cluster.post(complete(), **{"Idempotency-Key": uuid.uuid4().hex})
    cluster.wait_until(
        lambda: cluster.routers[1].http.get(f"/v1/requests/{reply.headers['X-Request-Id']}").is_success,
        "it is found",
        10,
    )


def test_the_drain_command(handing_off):
    run("baton", "drain", "context-0", "--url", handing_off.url)
    handing_off.wait_until(lambda: handing_off.workers()["context-0"]["state"] != "ready", "it drains", 10)
    assert handing_off.record(handing_off.post(complete()))["placement"] == "local"


def test_a_worker_of_another_dtype_is_refused(cluster):
    redis = psutil.Process(cluster.workers()["generation-0"]["pid"]).environ()["BATON_REDIS"]
    ports = [f"--{name}={port}" for name, port in zip(("port", "http-port", "kv-port"), free_ports(3), strict=True)]
    with pytest.raises(ProgramFailed, match="dtype is 'bfloat16', not 'float32'"):
        run("baton", "generation", f"--redis={redis}", *ports, "--dtype=bfloat16", "--max-model-len=2048", timeout=600)
    cluster.wait_until(lambda: len(cluster.workers()) == 3, "it is forgotten", 60)
