"""Room, fairness and the bound on the queue."""

import asyncio

import pytest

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

    simulate(scenario, disaggregate="always")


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

    simulate(scenario, disaggregate="always", max_queued=3)


def test_callers_get_equal_shares_and_priority_orders_each_ones_queue():
    async def scenario(world):
        await world.start(*FLEET, max_streams=1)
        calls = {f"a{index}": world.call(caller="a", priority=-(index == 3)) for index in range(4)}
        calls |= {f"b{index}": world.call(caller="b") for index in range(2)}
        for call in calls.values():
            await call.succeeds()
        assert finishing_order(calls) == ["a0", "a3", "b0", "b1", "a1", "a2"]

    simulate(scenario, disaggregate="always")


def test_single_requests_cannot_starve_a_family():
    async def scenario(world):
        await world.start(*FLEET, max_streams=4)
        calls = {"early": world.call(max_tokens=50), "family": world.call(n=4)}
        calls |= {f"late{index}": world.call(caller=f"c{index}") for index in range(8)}
        for call in calls.values():
            await call.succeeds()
        assert finishing_order(calls)[:2] == ["early", "family"]

    simulate(scenario, disaggregate="always")


@pytest.mark.parametrize("mode", ["always", "auto"])
@pytest.mark.parametrize("small", FLEET)
@pytest.mark.parametrize("limit", [{"kv_total_tokens": 256}, {"max_streams": 4}, {"max_streams": 1}])
def test_choices_that_cannot_fit_at_once_run_in_groups(mode, small, limit):
    async def scenario(world):
        for name in FLEET:
            await world.start(name, **limit if name == small else {})
        family, single = world.call(n=13, max_tokens=40), world.call()
        await family.succeeds()
        assert (await single.succeeds()).record.timings["admission_seconds"] < 1
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate=mode)


def test_a_family_outlives_the_only_worker_that_it_fits():
    async def scenario(world):
        await world.start("context-0", max_streams=2)
        (large,) = await world.start("generation-0")
        call = world.call(n=8, max_tokens=100)
        await world.until(lambda: len(call.tokens[7]) > 20)
        large.kill()
        await call.succeeds()

    simulate(scenario)


def test_a_streams_room_grows_with_it():
    async def scenario(world):
        await world.start("generation-0", kv_total_tokens=3000)
        long = world.call(max_tokens=2900)
        await world.until(lambda: len(long.tokens[0]) > 2200)
        late = world.call(max_tokens=600)
        await asyncio.sleep(0.3)
        assert (long.record.state, late.record.state) == ("generating", "queued")
        await late.succeeds()

    simulate(scenario)


def test_nothing_is_admitted_past_preempted_streams():
    async def scenario(world):
        (node,) = await world.start("generation-0", preempted=1)
        call = world.call()
        await asyncio.sleep(20)
        refused = world.call()
        await refused.fails(429)
        assert (node.engine.submitted, round(refused.request.error.retry_after)) == (0, 20)
        node.script.preempted = 0
        await call.succeeds()

    simulate(scenario, max_queued=1)


def test_a_drain_leaves_a_stream_where_it_is_until_another_worker_has_room():
    async def scenario(world):
        await world.start("generation-0", "generation-1", max_streams=1)
        short, long = world.call(max_tokens=1000), world.call(max_tokens=3000)
        await world.until(lambda: long.tokens[0])
        world.nodes[long.record.generation_workers[0]].host.drain()
        await short.succeeds()
        record = (await long.succeeds()).record
        assert len(record.generation_workers) == 2
        assert record.timings["longest_gap_seconds"] < 0.05  # of virtual time
        await world.assert_nothing_is_held()

    simulate(scenario)


def test_a_worker_that_refuses_a_request_is_passed_over():
    async def scenario(world):
        (refusing,) = await world.start("generation-0", refuses=True)
        await world.start("generation-1", step_seconds=0.02)
        await world.call().succeeds()
        assert refusing.engine.submitted == 1

    simulate(scenario)


def test_faults_shared_with_a_worker_that_then_dies_set_nobody_aside():
    async def scenario(world):
        context, generation = await world.start(*FLEET, transfers_fail=True)
        for call in [world.call() for _ in range(4)]:
            await call.succeeds()
        view = world.router.pool.fleet.workers[generation.name].load.view
        assert not view.can_transfer
        context.kill()
        await asyncio.sleep(1)
        assert view.can_transfer

    simulate(scenario, disaggregate="always")


def test_a_request_that_leaves_the_queue_unblocks_those_behind_it():
    async def scenario(world):
        await world.start(*FLEET, max_streams=2)
        long, family, single = world.call(max_tokens=2000), world.call(n=2), world.call()
        await asyncio.sleep(0.1)
        family.request.end(RequestError(499, "gone"))
        await single.succeeds()
        assert long.record.state == "generating"

    simulate(scenario, disaggregate="always")


def test_routers_see_each_others_load():
    async def scenario(world):
        other = world.add_router()
        nodes = await world.start("generation-0", "generation-1", "generation-2", "generation-3")
        for router in [world.router, other] * 6:
            world.call(router=router, max_tokens=3000)
            await asyncio.sleep(0.25)
        assert [len(node.engine.jobs) for node in nodes] == [3] * 4

    simulate(scenario)
