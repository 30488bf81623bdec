"""More models than fit: which of them sleeps, and what becomes of their requests."""

import asyncio
import random
import time

import pytest

from baton.cli import machine
from baton.cli.checkpoint import Checkpoint
from baton.cli.data_dir import open_data_dir
from baton.cli.layout import lay_out
from baton.cli.main import parse
from baton.cli.models import added_model
from baton.cli.plan import describe_plan
from baton.cli.room import RoomServer
from baton.common.errors import NoRoom
from baton.scheduling import room as policy
from baton.scheduling.room import Claim, Room, Status
from baton.v1.types_pb2 import Job
from baton.worker import engine_life
from harness.scripted import MODEL, Script, expected_tokens
from tests.fast.test_models import SMALL, script_of
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough

GB = 1 << 30


def awake(model, used_at, since=0.0, load_seconds=10.0):
    return Claim(model, since, Status.AWAKE, load_seconds, used_at)


def moved(claims, now, sizes=None, longest_wait=300):
    needs = {claim.model: {"memory": (sizes or {}).get(claim.model, 1)} for claim in claims}
    return [(claim.model, claim.status.name) for claim in Room(claims, needs, {"memory": 3}, longest_wait).advance(now)]


def test_the_least_recently_used_models_sleep_and_no_more_than_must():
    def claims():
        return [awake("a", 50), awake("b", 20), awake("c", 30), Claim("new", 100)]

    assert moved(claims(), 100) == [("b", "LEAVING")]
    assert moved(claims(), 100, {"new": 2}) == [("b", "LEAVING"), ("c", "LEAVING")]


def test_the_order_of_use_counts_however_quickly_the_models_load():
    claims = [awake(model, used_at, load_seconds=0.1) for model, used_at in (("a", 99.9), ("b", 99.8), ("c", 99.95))]
    assert moved([*claims, Claim("new", 100)], 100.85) == [("b", "LEAVING")]


def test_a_model_loads_only_once_the_other_has_gone():
    claims = [awake("old", 0), Claim("new", 100)]
    assert moved(claims, 100, {"new": 3}) == [("old", "LEAVING")]
    assert moved(claims, 200, {"new": 3}) == []
    assert moved(claims[1:], 200, {"new": 3}) == [("new", "LOADING")]


def test_only_a_model_on_the_same_gpu_sleeps():
    claims = [awake("elsewhere", 0), awake("here", 50), Claim("new", 100)]
    needs = {"elsewhere": {"0": 0.9}, "here": {"1": 0.9}, "new": {"1": 0.9}}
    assert Room(claims, needs, {"0": 1, "1": 1}, 300).advance(100) == [claims[1]]


@pytest.mark.parametrize(
    ("asked_at", "longest_wait", "ends_at"), [(1, 300, 40), (1000, 300, 1010), (1, 100, 25)], ids=str
)
def test_a_busy_model_keeps_its_turn(asked_at, longest_wait, ends_at):
    for now, expected in ((ends_at - 0.1, []), (ends_at, [("busy", "LEAVING")])):
        assert moved([awake("busy", now), Claim("new", asked_at)], now, {"new": 3}, longest_wait) == expected


def test_a_model_that_has_just_become_idle_sleeps_and_not_a_busy_one():
    claims = [awake("busy", 1000), awake("idle", 999.5, since=990), Claim("new", 1000)]
    assert moved(claims, 1000, {"new": 2}) == []
    claims[0].used_at = 1001
    assert moved(claims, 1001, {"new": 2}) == [("idle", "LEAVING")]


@pytest.mark.parametrize("seed", range(10))
def test_busy_models_never_overfill_the_room_and_each_gets_its_turns(seed):
    rng, load, claims = random.Random(seed), 3, []
    workers = [(model, index) for model in "abcde" for index in range(rng.randint(1, 2))]
    needs = {
        model: {gpu: rng.choice([0.3, 0.5, 0.9]) for gpu in rng.sample("01", rng.randint(1, 2))} for model in "abcde"
    }
    of_worker, served_at = {}, dict.fromkeys(workers, 0)
    for now in range(600):
        for worker in workers:
            claim = of_worker.get(worker)
            if claim is None:
                claims.append(of_worker.setdefault(worker, Claim(worker[0], now)))
            elif claim.status is Status.LEAVING and rng.random() < 0.5:
                claims.remove(of_worker.pop(worker))
            elif claim.status is Status.AWAKE or (claim.status is Status.LOADING and now >= claim.since + load):
                claim.note_use(now, now)
                served_at[worker] = now
        ages = {claim: now - claim.since for claim in claims}
        for claim in Room(claims, needs, {"0": 1, "1": 1}, 300).advance(now):
            if claim.status is Status.LEAVING:
                assert max(age for other, age in ages.items() if other.model == claim.model) >= 4 * load
        holders = {claim.model for claim in claims if claim.status is not Status.WAITING}
        assert all(sum(needs[model].get(gpu, 0) for model in holders) <= 1 for gpu in "01")
        assert now - min(served_at.values()) < 150


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The workers of a `baton up`, for models whose names are the sizes of their weights."""
    with open_data_dir(tmp_path) as data:

        def inspect(model):
            return Checkpoint({}, int(model.name.split("GB")[0]) * GB if "GB" in model.name else 1, True)

        def plan(*flags, gpus=(), free=32):
            monkeypatch.setattr(machine, "visible_gpus", lambda: list(gpus))
            monkeypatch.setattr(machine, "gpu_memory", lambda: dict.fromkeys(gpus, 24 * GB))
            monkeypatch.setattr(machine, "free_memory", lambda: free * GB)
            args = parse(["up", *flags, "--dry-run"])
            layout = lay_out(args, data, inspect)
            assert ("take turns" in describe_plan(args, layout, tmp_path)) == layout.workers.takes_turns
            return layout.workers

        yield plan


def test_models_that_do_not_fit_a_gpu_together_each_have_all_of_it(plan):
    workers = plan("15GB", "--add-model", "14GB", "2GB --gpu-memory-utilization 0.15", gpus="0")
    assert workers.takes_turns
    assert [worker.needs for worker in workers.services] == [{"0": 0.85}, {"0": 0.85}, {"0": 0.15}]
    assert not plan("15GB", "--add-model", "2GB", gpus="0").takes_turns


def test_on_cpus_each_model_must_fit_alone(plan):
    workers = plan("20GB", "--dtype=bfloat16", "--add-model", "16GB --dtype bfloat16 --kv-cache-cap 1GB")
    assert [round(worker.needs["memory"] / GB, 1) for worker in workers.services] == [24.5, 17.5]
    assert workers.takes_turns
    assert 30 * GB < workers.capacity["memory"] < 32 * GB
    with pytest.raises(NoRoom, match="too little memory: one worker needs"):
        plan("2GB", "--add-model", "40GB")


@pytest.mark.parametrize("gpus", ["", "0"], ids=["cpu", "gpu"])
def test_a_model_that_is_added_later_may_take_turns(plan, monkeypatch, gpus):
    workers = plan("20GB", "--dtype=bfloat16", gpus=gpus)
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * GB)
    workers.add_model(model := added_model("16GB --dtype bfloat16"))
    with pytest.raises(NoRoom):
        workers.plan_more(model, {"generation": 1})
    assert not workers.takes_turns
    workers.plan_more(model, {"generation": 1}, may_take_turns=True)
    assert workers.takes_turns
    with pytest.raises(NoRoom):  # a model's own workers are awake together
        workers.plan_more(model, {"generation": 1})


async def test_a_job_counts_as_use_at_once(plan, monkeypatch):
    monkeypatch.setattr(engine_life, "TICK_SECONDS", 60)
    workers = plan(MODEL, "--context=0")
    async with (server := RoomServer(workers, longest_wait=30)).listening(), Stack(None) as stack:
        running = await stack.add_worker("generation", room_socket=workers.room_socket)
        await asyncio.sleep(policy.QUIET_SECONDS)
        (claim,), began = server._claims, time.monotonic()
        running.worker.host.accept(Job(log={"prompt_token_ids": PROMPT, "choices": [{}]}), "generation", print)
        await until(lambda: claim.used_at >= began, 5)


async def test_two_busy_models_take_turns_and_a_stream_outlasts_them_whole(plan, redis, monkeypatch):
    monkeypatch.setattr(policy, "QUIET_SECONDS", 0.3)
    workers = plan(MODEL, "--context=0", "--add-model", SMALL, "--max-awake-models=1")
    for worker, name in zip(workers.services, ("generation-0", "generation-1"), strict=True):
        worker.name = name
    async with RoomServer(workers, longest_wait=30).listening(), Stack(redis.url) as stack:
        shared = {"room_socket": workers.room_socket, "drain_seconds": 0.1}
        first = await stack.add_worker("generation", Script(), **shared)
        second = await stack.add_worker("generation", script_of(SMALL, 1024), model=SMALL, **shared)
        assert first.worker.host.state == "sleeping"
        front = await stack.add_router()

        async def ask(model):
            reply = await front.http.post("/v1/completions", json=completion(600, model=model))
            assert reply.json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 600)

        asking = asyncio.gather(ask(MODEL), ask(SMALL))
        while not (await asyncio.wait([asking], timeout=0.01))[0]:
            assert not (first.engine.jobs and second.engine.jobs)
        await asking
        assert min(first.engine.submitted, second.engine.submitted) > 1
