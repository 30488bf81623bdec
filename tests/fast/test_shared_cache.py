"""What the fleet has computed once, it does not compute again."""

import asyncio

from harness.scripted import BLOCK, Script
from tests.support.world import simulate

PREFIX = list(range(1000, 1000 + 20 * BLOCK))
COSTLY = {"prefill_token": 0.001}


def computed(nodes):
    return sum(node.engine.computed_tokens for node in nodes)


def test_the_previous_answer_is_fetched_from_the_generation_worker():
    async def scenario(world):
        await world.start("context-0", "generation-0", **COSTLY)
        first = await world.call(PREFIX, max_tokens=4 * BLOCK + 1).succeeds()
        await asyncio.sleep(0.3)
        record = (await world.call([*PREFIX, *first.tokens[0], 5]).succeeds()).record
        assert (record.context_worker, record.cached_tokens, record.pulled_tokens) == (
            "context-0",
            24 * BLOCK,
            4 * BLOCK,
        )
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always")


def test_a_burst_with_one_new_prefix_computes_it_once_and_spreads():
    async def scenario(world):
        nodes = await world.start(*(f"generation-{index}" for index in range(4)), **COSTLY)
        calls = [world.call([*PREFIX, 2000 + index], max_tokens=200) for index in range(12)]
        await asyncio.gather(*(call.succeeds() for call in calls))
        assert computed(nodes) == len(PREFIX) + 12
        assert len({call.record.generation_workers[0] for call in calls}) == 4
        await world.assert_nothing_is_held()

    simulate(scenario)


def test_a_fetch_that_fails_is_computed():
    async def scenario(world):
        context, _ = await world.start("context-0", "generation-0", **COSTLY)
        first = await world.call(PREFIX, max_tokens=4 * BLOCK + 1).succeeds()
        await asyncio.sleep(0.3)
        context.script.transfers_fail = True
        record = (await world.call([*PREFIX, *first.tokens[0], 5]).succeeds()).record
        assert (record.cached_tokens, record.pulled_tokens) == (len(PREFIX), 0)
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always")


def test_a_drain_moves_streams_with_their_kv():
    async def scenario(world):
        (leaving,) = await world.start("generation-0", **COSTLY)
        stream = world.call(PREFIX, max_tokens=1000)
        (staying,) = await world.start("generation-1", **COSTLY)
        leaving.host.drain()
        await stream.succeeds()
        assert stream.record.generation_workers == ["generation-0", "generation-1"]
        assert stream.record.recomputed_tokens < BLOCK < stream.record.transferred_tokens
        assert computed([staying]) < BLOCK
        await world.assert_nothing_is_held()

    simulate(scenario)


def test_a_worker_about_to_preempt_is_relieved_only_while_another_has_room():
    async def scenario(world):
        (crowded,) = await world.start("generation-0", kv_total_tokens=2500, **COSTLY)
        calls = [world.call([first, *PREFIX], max_tokens=2000) for first in (1, 2)]
        await world.until(lambda: len(calls[0].tokens[0]) > 950)
        crowded.script.kv_used_tokens = 2490
        await asyncio.sleep(0.3)
        assert [step.note for call in calls for step in call.record.timeline if step.note] == []
        await world.start("generation-1", **COSTLY)
        await asyncio.gather(*(call.succeeds() for call in calls))
        assert [call.record.generation_workers[-1] for call in calls] == ["generation-0", "generation-1"]
        assert calls[1].record.recomputed_tokens < BLOCK

    simulate(scenario)


def test_a_prompt_goes_to_the_worker_whose_tier_has_it():
    async def scenario(world):
        disk = set()
        old = world.spawn("generation-0", Script(has_disk=disk, **COSTLY))
        await world.call([*PREFIX, 1]).succeeds()
        old.kill()
        world.spawn("generation-0", Script(has_disk=disk, **COSTLY))
        await world.start("generation-1", "generation-2", "generation-3", **COSTLY)
        record = (await world.call([*PREFIX, 2]).succeeds()).record
        assert (record.generation_workers, record.restored_tokens) == (["generation-0"], len(PREFIX))

    simulate(scenario)
