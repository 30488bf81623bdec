"""Neither copies of one call nor a priority win a caller more than its share of the queue."""

import asyncio

from tests.support.world import simulate

WORKERS = [f"generation-{index}" for index in range(4)]
PROMPT = list(range(1000, 1010))


def copies(world, count, **options):
    return [world.call(PROMPT, "copier", digest="same", **options) for _ in range(count)]


def test_copies_that_were_held_back_wait_for_their_callers_turn():
    async def scenario(world):
        await world.start(*WORKERS, max_streams=1)
        same = copies(world, 40, max_tokens=20)
        others = [world.call(caller="other", weight=10, max_tokens=20) for _ in range(8)]
        for call in others:
            await call.succeeds()
        assert sum(call.record.state == "queued" for call in same) > 25
        for call in same:
            await call.succeeds()
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="auto")


def test_a_queue_full_of_copies_refuses_the_last_copy():
    async def scenario(world):
        nodes = await world.start(*WORKERS, max_streams=1, ignored_prompts=(PROMPT[0],))
        same = copies(world, 12)
        await asyncio.sleep(0.1)
        assert world.router.pool.queue.queued == 10
        others = [world.call([PROMPT[0], 2000 + index], "other") for index in range(3)]
        await asyncio.sleep(0.1)
        assert [call for call in same + others if call.request.error] == same[-1:]
        await same.pop().fails(429)
        for node in nodes:
            node.script.ignored_prompts = ()
        for call in same + others:
            await call.succeeds()
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="auto", max_queued=10)


def test_streams_that_lost_their_worker_go_on_in_the_order_that_they_came_back():
    async def scenario(world):
        calls = []
        for name, caller, priority in zip(WORKERS, "ab", (0, -1000), strict=False):
            await world.start(name, max_streams=1, step_seconds=0.01)
            calls.append(world.call(caller=caller, priority=priority, max_tokens=500))
            await world.until(lambda: len(calls[-1].tokens[0]) > 20)
        for node in world.nodes.values():
            node.kill()
            await asyncio.sleep(0.5)
        await world.start("generation-2", max_streams=1)
        await calls[0].succeeds()
        assert not calls[1].request.ended.is_set()
        await calls[1].succeeds()

    simulate(scenario, disaggregate="auto")
