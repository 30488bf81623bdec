"""`baton status` says when history that was evicted is computed again."""

import asyncio

from rich.console import Console

from baton.cli.status import render
from baton.router.front.http.observing import describe_cluster
from baton.scheduling.holdings import Directory
from harness.scripted import BLOCK
from tests.support.world import simulate

HISTORY = list(range(1000, 1000 + 20 * BLOCK + 1))


def status(router):
    with (console := Console(width=200)).capture() as printed:
        console.print(render(describe_cluster(router)))
    return printed.get()


def test_status_counts_evicted_history_and_names_the_flag():
    async def scenario(world):
        (node,) = await world.start("generation-0")
        for _ in range(2):
            await world.call(HISTORY).succeeds()
            await asyncio.sleep(1)
        assert "evicted" not in status(world.router)
        node.engine.evict()
        await world.call().succeeds()  # an engine evicts, and reports that, as it serves
        await asyncio.sleep(1)
        await world.call([*HISTORY, *range(5000, 5000 + 3 * BLOCK)]).succeeds()
        advice = f"{20 * BLOCK} tokens of evicted history were computed again. --kv-disk FOLDER would keep them"
        assert advice in status(world.router)

    simulate(scenario)


def test_a_block_that_a_worker_or_tier_still_has_does_not_count():
    directory = Directory()
    directory.evictions.add([2, 3, 4])
    assert directory.evicted_tokens([1, 2, 3, 4], 16, tokens=64, known_tokens=16) == 32
    directory.stored.store(0, [2])
    assert directory.evicted_tokens([1, 2, 3, 4], 16, tokens=64, known_tokens=16) == 0
