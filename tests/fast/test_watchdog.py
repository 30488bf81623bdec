"""Jobs that get nowhere are moved, and engines that are only slow are left alone."""

import asyncio
from unittest.mock import Mock, patch

import pytest

from baton.common.errors import RequestError
from baton.v1.types_pb2 import Adapter
from harness.scripted import FINGERPRINT, Script, ScriptedEngine
from tests.support.world import simulate

pytestmark = pytest.mark.thorough

STUCK = 555


def causes(world):
    return [each["cause"] for each in world.router.telemetry.recoveries]


@pytest.mark.parametrize("stuck", ["context-0", "generation-0"])
def test_a_job_that_an_idle_engine_ignores_is_moved_to_another_worker(stuck):
    async def scenario(world):
        for name in ("context-0", "generation-0"):
            await world.start(name, step_seconds=0.05, ignored_prompts=(STUCK,) * (name == stuck))
        record = (await world.call([STUCK, 1000]).succeeds()).record
        assert causes(world) == ["stalled"]
        assert stuck not in record.generation_workers
        assert 15 < record.timings["total_seconds"] < 17
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always")


def test_a_stream_that_stands_still_beside_moving_ones_is_moved():
    async def scenario(world):
        (worker,) = await world.start("generation-0", step_seconds=0.1)
        bystander, stuck = world.call(max_tokens=2000), world.call([STUCK, 1000], max_tokens=50)
        await world.until(lambda: stuck.tokens[0])
        worker.script.ignored_prompts = (STUCK,)
        await world.start("generation-1")
        assert (await stuck.succeeds()).record.generation_workers == ["generation-0", "generation-1"]
        assert not bystander.request.ended.is_set()
        assert (await bystander.succeeds()).record.generation_workers == ["generation-0"]

    simulate(scenario)


def test_a_job_that_waits_behind_moving_ones_keeps_its_place():
    async def scenario(world):
        (worker,) = await world.start("generation-0", step_seconds=0.1, ignored_prompts=(STUCK,))
        ahead, behind = world.call(max_tokens=3000), world.call([STUCK, 1000])
        await ahead.succeeds()
        worker.script.ignored_prompts = ()
        await behind.succeeds()
        assert causes(world) == []

    simulate(scenario)


@pytest.mark.parametrize(
    ("compiling", "seconds", "state"), [(True, 60, "ready"), (True, 130, "dead"), (False, 6, "dead")]
)
def test_a_silent_engine_has_longer_while_it_compiles(compiling, seconds, state):
    async def scenario(world):
        (worker,) = await world.start("generation-0", compiling=compiling)
        worker.script.frozen = True
        await asyncio.sleep(seconds)
        assert worker.host.state == state

    simulate(scenario)


def test_a_slow_step_outlasts_the_client_that_asked_for_it():
    async def scenario(world):
        worker = world.spawn("generation-0", Script(ignored_prompts=(STUCK,)))
        await asyncio.sleep(0.5)
        call = world.call([STUCK], slow_start=True)
        await world.until(lambda: worker.engine.jobs)
        worker.script.frozen = True
        await asyncio.sleep(2)
        call.request.end(None)
        await asyncio.sleep(30)
        worker.script.frozen = False
        await world.call().succeeds()

    simulate(scenario)


@pytest.mark.parametrize("leaves_after", [0.01, 3, 20])
def test_a_client_that_leaves_a_slow_step_does_not_kill_the_worker(leaves_after):
    async def scenario(world):
        (worker,) = await world.start("generation-0")
        worker.script.frozen = True
        call = world.call(slow_start=True)
        await asyncio.sleep(leaves_after)
        call.request.end(RequestError(499, "gone"))
        await asyncio.sleep(60)
        worker.script.frozen = False
        await world.call().succeeds()

    simulate(scenario)


def test_a_joining_worker_may_take_long_over_an_adapter():
    async def scenario(world):
        world.router.pool.served = served = Mock(api=Mock(fingerprint=FINGERPRINT, needs_tasks=False))
        served.adapters.loaded = {"slow": Adapter(engine_name="slow")}
        with patch.object(ScriptedEngine, "_obey", autospec=True) as obey:
            obey.side_effect = lambda engine, command: setattr(engine.script, "frozen", True)
            (worker,) = await world.start("generation-0")
            await asyncio.sleep(60)
        assert worker.script.frozen
        assert (worker.host.state, world.router.pool.fleet.usable) == ("ready", {})

    simulate(scenario)


def test_slow_work_that_is_done_does_not_hide_a_hang():
    async def scenario(world):
        (worker,) = await world.start("generation-0")
        await world.call(slow_start=True).succeeds()
        worker.script.frozen = True
        await asyncio.sleep(6)
        assert worker.host.state == "dead"

    simulate(scenario)
