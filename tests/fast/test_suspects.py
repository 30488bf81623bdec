"""A request that kills workers costs two of them, and those beside it nothing."""

import asyncio
import math

import pytest

from harness.scripted import POISON
from tests.support.world import Call, simulate

FLEET = [f"{role}-{index}" for role in ("context", "generation") for index in range(5)]
MODES = pytest.mark.parametrize("mode", ["always", "auto"])


def dead(world):
    return sum(node.host.state == "dead" or node.life.done() for node in world.nodes.values())


def kill_whole_workers(world):
    for node in world.nodes.values():
        node.engine.crash = node.kill


@MODES
@pytest.mark.parametrize("kills", ["engine", "worker"])
@pytest.mark.parametrize("prompts", [[POISON], [POISON] * 12, [2000, POISON, 3000, POISON, POISON] * 3])
def test_poison_costs_two_workers_and_its_repeats_none(mode, kills, prompts):
    async def scenario(world):
        await world.start(*FLEET)
        if kills == "worker":
            kill_whole_workers(world)
        for _ in range(3):
            first = world.call([prompts[0]], digest="poison", max_tokens=1000)
            for token in prompts[1:]:
                Call(first.request, [token], max_tokens=1000)
            assert "--max-crashes is 2" in await first.fails(500)
            assert first.request.error.retry_after == math.inf
            await asyncio.sleep(1)
            assert dead(world) == 2
        await world.call().succeeds()
        await world.assert_nothing_is_held(11)

    simulate(scenario, disaggregate=mode)


@MODES
@pytest.mark.parametrize("seed", range(10))
def test_old_and_new_requests_beside_poison_are_served(mode, seed):
    async def scenario(world):
        await world.start("context-0", "context-1", "generation-0")
        bystanders = [world.call(max_tokens=300) for _ in range(8)]
        await asyncio.sleep(0.1)
        bystanders += [world.call(max_tokens=50) for _ in range(4)]
        poison = world.call([POISON])
        bystanders += [world.call(max_tokens=50) for _ in range(4)]
        await poison.fails(500)
        for call in bystanders:
            await call.succeeds()
        assert dead(world) == 2

    simulate(scenario, seed, disaggregate=mode)


def test_workers_that_go_silent_together_count_once():
    async def scenario(world):
        nodes = await world.start(*FLEET)
        call = world.call(max_tokens=300)
        await world.until(lambda: len(call.tokens[0]) > 2)
        for node in nodes:
            node.endpoint.thawed.clear()
            asyncio.get_running_loop().call_later(20, node.endpoint.thawed.set)
        world.nodes[call.record.generation_workers[0]].kill()
        await call.succeeds()

    simulate(scenario)


def test_new_poison_does_not_get_a_request_on_trial_blamed():
    async def scenario(world):
        await world.start("generation-0", "generation-1", "generation-2", "generation-3", ignored_prompts=(555,))
        slow = world.call([555, 1000])
        await asyncio.sleep(0.5)
        next(node for node in world.nodes.values() if node.engine.jobs).kill()
        await asyncio.sleep(0.5)
        (trying,) = (node for node in world.nodes.values() if node.engine.jobs and not node.life.done())
        for node in world.nodes.values():
            node.script.ignored_prompts = (555, 556)
        newcomers = [world.call([556, 1000]) for _ in range(6)]
        await asyncio.sleep(0.5)
        assert len(trying.engine.jobs) == 1
        for node in world.nodes.values():
            node.script.ignored_prompts = ()
        for call in (slow, *newcomers):
            await call.succeeds()

    simulate(scenario)


@MODES
def test_a_body_that_was_served_is_not_blamed_for_earlier_crashes(mode):
    async def scenario(world):
        await world.start(*FLEET)
        calls = []  # kept, as garbage is until it is collected
        for _ in range(4):
            calls.append(world.call(digest="innocent", max_tokens=300))
            await world.until(lambda: len(calls[-1].tokens[0]) > 2)
            world.nodes[calls[-1].record.generation_workers[0]].kill()
            await calls[-1].succeeds()

    simulate(scenario, disaggregate=mode)


@pytest.mark.parametrize("noticed_after", [0.05, 0.5])
def test_an_engine_that_dies_with_another_worker_counts_once_though_it_is_noticed_later(noticed_after):
    async def scenario(world):
        first, second = await world.start("generation-0", "generation-1")
        call = world.call(max_tokens=300)
        await world.until(lambda: len(call.tokens[0]) > 2)
        serving, other = (first, second) if first.engine.jobs else (second, first)
        other.script.frozen = True
        serving.kill()
        await asyncio.sleep(noticed_after)
        other.engine.crash()
        await world.start("generation-2")
        await call.succeeds()

    simulate(scenario)
