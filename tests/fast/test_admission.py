"""Room, fairness and the bound on the queue."""

import asyncio

from baton.common.errors import RequestError
from tests.support.world import simulate

FLEET = ("context-0", "generation-0")


def finishing_order(calls):
    return sorted(calls, key=lambda name: calls[name].record.timings["admission_seconds"])


def test_nothing_is_prefilled_without_room_to_decode_it():
    async def scenario(world):
        context, _ = await world.start(*FLEET, max_streams=1)
        first, second = world.call(max_tokens=200), world.call()
        await world.until(lambda: len(first.tokens[0]) > 100)
        assert (context.engine.submitted, second.record.state) == (1, "queued")
        await second.succeeds()

    simulate(scenario)


def test_a_full_queue_refuses_the_caller_who_filled_it():
    async def scenario(world):
        context, _ = await world.start(*FLEET, max_streams=1)
        greedy = [world.call(caller="greedy") for _ in range(6)]
        modest = world.call(caller="modest")
        await modest.succeeds()
        for call in greedy[:3]:
            await call.succeeds()
        for call in greedy[3:]:
            assert "--max-queued is 3" in await call.fails(429)
        assert context.engine.submitted == 4

    simulate(scenario, max_queued=3)


def test_callers_take_turns_and_priority_orders_each_ones_queue():
    async def scenario(world):
        await world.start(*FLEET, max_streams=1)
        calls = {f"a{index}": world.call(caller="a", priority=-(index == 3)) for index in range(4)}
        calls |= {f"b{index}": world.call(caller="b") for index in range(2)}
        for call in calls.values():
            await call.succeeds()
        assert finishing_order(calls) == ["a0", "a3", "b0", "a1", "b1", "a2"]

    simulate(scenario)


def test_single_requests_cannot_starve_a_family():
    async def scenario(world):
        await world.start(*FLEET, max_streams=4)
        calls = {"early": world.call(max_tokens=50), "family": world.call(n=4)}
        calls |= {f"late{index}": world.call(caller=f"c{index}") for index in range(8)}
        for call in calls.values():
            await call.succeeds()
        assert finishing_order(calls)[:2] == ["early", "family"]

    simulate(scenario)


def test_a_family_that_can_never_fit_is_refused_at_once():
    async def scenario(world):
        context, _ = await world.start(*FLEET, kv_total_tokens=256)
        assert "n=16 can never fit" in await world.call(n=16, max_tokens=40).fails(400)
        assert not context.engine.submitted
        await world.call(n=4, max_tokens=40).succeeds()

    simulate(scenario)


def test_a_request_that_leaves_the_queue_unblocks_those_behind_it():
    async def scenario(world):
        await world.start(*FLEET, max_streams=2)
        long, family, single = world.call(max_tokens=2000), world.call(n=2), world.call()
        await asyncio.sleep(0.1)
        family.exchange.end(RequestError(499, "gone"))
        await single.succeeds()
        assert long.record.state == "generating"

    simulate(scenario)


def test_routers_see_each_others_load():
    async def scenario(world):
        other = world.add_router()
        nodes = await world.start("generation-0", "generation-1", "generation-2", "generation-3")
        for router in [world.router, other] * 6:
            world.call(router=router, max_tokens=3000)
            await asyncio.sleep(0.25)
        assert [len(node.engine.jobs) for node in nodes] == [3] * 4

    simulate(scenario)
