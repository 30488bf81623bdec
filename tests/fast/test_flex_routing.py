"""Flex work in the router's queue and in placement, and under the watchdog."""

import asyncio
import random

from baton.common.service_tier import ServiceTier
from tests.support.world import simulate

FLEX = {"service_tier": ServiceTier.FLEX}
PAUSED = 555


def test_flex_work_waits_for_all_others_with_no_deadline_and_holds_no_room_against_them():
    async def scenario(world):
        await world.start("generation-0", step_seconds=0.1, max_streams=1)
        running, waiting = world.call(max_tokens=300, **FLEX), world.call(**FLEX)
        await asyncio.sleep(1)
        others = [world.call(max_tokens=20) for _ in range(2)]
        await asyncio.sleep(0.5)
        assert [bool(each.tokens[0]) for each in (running, waiting, *others)] == [True, False, True, False]
        assert world.router.queued == 1
        for call in (*others, running, waiting):
            await call.succeeds()
        assert waiting.record.timings["admission_seconds"] > 25
        await world.assert_nothing_is_held()

    simulate(scenario, queue_seconds=5)


def test_a_full_flex_queue_refuses_only_flex_work():
    async def scenario(world):
        await world.start("generation-0", step_seconds=0.1, max_streams=1)
        first, flex, queued = world.call(), [world.call(**FLEX) for _ in range(3)], world.call()
        assert "--max-queued" in await flex.pop().fails(429)
        for call in (first, queued, *flex):
            await call.succeeds()

    simulate(scenario, max_queued=2)


def test_lines_follow_their_prefix_and_are_never_handed_off():
    async def scenario(world):
        await world.start("context-0", "generation-0", prefill_token=1e-3)
        prefixes = [random.Random(seed).choices(range(1000, 9000), k=640) for seed in range(2)]
        groups = [[world.call([*prefix, 1000 + line], **FLEX) for line in range(6)] for prefix in prefixes]
        workers = [{(await call.succeeds()).record.prefill_workers[0] for call in group} for group in groups]
        assert sorted(map(sorted, workers)) == [["context-0"], ["generation-0"]]
        assert {call.record.placement for group in groups for call in group} == {"local"}

    simulate(scenario, disaggregate="always")


def test_no_other_request_waits_for_a_prefix_that_flex_work_has_yet_to_compute():
    async def scenario(world):
        await world.start("generation-0", ignored_prompts=(PAUSED,))
        prompt = [PAUSED, *range(1000, 1640)]
        flex = world.call(prompt, **FLEX)
        await asyncio.sleep(0.1)
        fleet, hashes = world.router.pool.fleet, flex.request._sequences[0].block_hashes(16)
        assert fleet.look_up(hashes, len(prompt), is_flex=True).pending
        assert not fleet.look_up(hashes, len(prompt)).pending

    simulate(scenario)


def test_flex_work_is_stalled_only_on_an_engine_that_has_nothing_else_to_do():
    async def scenario(world):
        await world.start("generation-0", step_seconds=0.5, ignored_prompts=(PAUSED,))
        flex, other = world.call([PAUSED, 1000], **FLEX), world.call(max_tokens=400)
        await other.succeeds()
        assert not world.router.telemetry.recoveries
        await world.start("generation-1")
        await flex.succeeds()
        assert [each["cause"] for each in world.router.telemetry.recoveries] == ["stalled"]

    simulate(scenario)


def test_flex_work_leaves_a_draining_worker_at_once_and_outlives_a_dead_one():
    async def scenario(world):
        (first,) = await world.start("generation-0", step_seconds=0.1)
        flex = world.call(max_tokens=100, n=2, **FLEX)
        await asyncio.sleep(1)
        first.host.drain()
        await asyncio.sleep(0.5)
        assert first.host.is_idle
        (second,) = await world.start("generation-1", step_seconds=0.1)
        await asyncio.sleep(3)
        second.kill()
        await world.start("generation-2")
        assert len((await flex.succeeds()).record.generation_workers) == 3

    simulate(scenario)


def test_a_flex_stream_does_not_delay_the_end_of_its_models_turn():
    async def scenario(world):
        (worker,) = await world.start("generation-0", step_seconds=0.1)
        flex = world.call(max_tokens=100, **FLEX)
        await asyncio.sleep(1)
        worker.host.sleep()
        await asyncio.sleep(0.3)
        assert not worker.host.jobs.active
        await flex.succeeds()

    simulate(scenario)


def test_after_a_death_no_other_request_waits_for_the_trial_of_flex_work():
    async def scenario(world):
        (first,) = await world.start("generation-0", step_seconds=0.1, ignored_prompts=(PAUSED,))
        flex = world.call([PAUSED, 1000], **FLEX)
        await asyncio.sleep(0.1)
        other = world.call(max_tokens=12)
        await asyncio.sleep(0.5)
        (second,) = await world.start("generation-1", step_seconds=0.1, ignored_prompts=(PAUSED,))
        busy = world.call(max_tokens=300)  # flex work gives way to it, so its trial does not end
        await asyncio.sleep(0.1)
        first.kill()
        assert (await other.succeeds()).record.timings["total_seconds"] < 5
        second.engine.script.ignored_prompts = ()
        for call in (flex, busy):
            await call.succeeds()

    simulate(scenario)
