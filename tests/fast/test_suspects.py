"""A request that kills workers costs two of them, and those beside it nothing."""

import asyncio
import collections
from unittest.mock import Mock

import pytest

from baton.common.errors import RequestError
from baton.scheduling.placement import place
from harness.scripted import POISON
from tests.support.world import Call, simulate

pytestmark = pytest.mark.thorough

FLEET = [f"{role}-{index}" for role in ("context", "generation") for index in range(5)]
LATE = 103
MODES = pytest.mark.parametrize("mode", ["always", "auto"])


def dead(world):
    return sum(node.host.state == "dead" or node.life.done() for node in world.nodes.values())


def kill_whole_workers(world):
    for node in world.nodes.values():
        node.engine.crash = node.kill


def kill_in_decode(node, after_tokens):
    """Its engine dies in any step but a job's first, once a prompt that starts with LATE has that much output."""
    engine, step = node.engine, node.engine._step

    def fatal_step(job_id, job):
        is_late = job.submit.job.log.prompt_token_ids[0] == LATE and (job.has_started or job.submit.handle)
        if is_late and len(job.leading) > after_tokens:
            return engine.crash()
        return step(job_id, job)

    engine._step = fatal_step


class Batch:
    """One call with several prompts, which ends with the last of them."""

    def __init__(self, world, prompts, caller="a", digest=None, **options):
        first = world.call(prompts[0], caller, digest=digest, **options)
        self.request, end = first.request, first.request.end
        self.calls = [first, *(Call(first.request, prompt, **options) for prompt in prompts[1:])]
        self.request.end = lambda error: (error or self._is_whole()) and end(error)

    def _is_whole(self):
        return all(call.tokens == call.expected for call in self.calls)

    @property
    def progress(self):
        return [len(call.tokens[0]) for call in self.calls]

    async def succeeds(self):
        for call in self.calls:
            await call.succeeds()

    async def fails(self, status):
        return await self.calls[0].fails(status)


def busy(world):
    return [node for node in world.nodes.values() if not node.life.done() and node.engine.jobs]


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
            assert 50 < first.request.error.retry_after <= 60
            assert not first.request.error.should_retry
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


@MODES
def test_the_work_of_restarting_suspects_grows_only_with_their_number(mode, monkeypatch):
    def placements(suspects):
        counted = Mock(wraps=place)
        monkeypatch.setattr("baton.router.pool.queue.place", counted)

        async def scenario(world):
            await world.start("generation-0")
            calls = [world.call([2000 + index], max_tokens=12) for index in range(suspects)]
            await asyncio.sleep(0.01)
            world.nodes["generation-0"].kill()
            await world.start("context-0", "generation-1")
            for call in calls:
                await call.succeeds()

        simulate(scenario, disaggregate=mode)
        assert counted.call_count >= 2 * suspects
        return counted.call_count

    assert placements(80) < 6 * placements(20)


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

    simulate(scenario, disaggregate="always")


def test_a_suspect_does_not_wait_for_a_worker_that_is_known_to_be_lost():
    async def scenario(world):
        nodes = await world.start("generation-0", "generation-1")
        call = world.call(max_tokens=2000)
        await world.until(lambda: len(call.tokens[0]) > 20)
        for node in sorted(nodes, key=lambda each: not each.engine.jobs):  # so the stream moves to the second one
            node.endpoint.thawed.clear()
            await asyncio.sleep(1.5)
        await asyncio.sleep(2.8)
        await world.start("generation-2")
        assert (await call.succeeds()).record.timings["longest_gap_seconds"] < 7  # of virtual time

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


@MODES
@pytest.mark.parametrize("kills", ["engine", "worker"])
def test_poison_that_is_sent_many_times_at_once_costs_two_workers(mode, kills):
    async def scenario(world):
        await world.start(*FLEET)
        if kills == "worker":
            kill_whole_workers(world)
        for call in [world.call([POISON], digest="poison") for _ in range(30)]:
            assert "refused for 60 s" in await call.fails(500)
        await asyncio.sleep(1)
        assert dead(world) == 2

    simulate(scenario, disaggregate=mode)


@MODES
def test_innocent_copies_spread_over_the_fleet(mode):
    async def scenario(world):
        await world.start(*FLEET, max_streams=64, stream_seconds=0.001)
        prompt = list(range(1000, 1010))
        calls = [world.call(prompt, digest="same", max_tokens=50) for _ in range(40)]
        workers = collections.Counter([(await call.succeeds()).record.generation_workers[0] for call in calls])
        assert max(workers.values()) <= 12

    simulate(scenario, disaggregate=mode)


@MODES
@pytest.mark.parametrize(("after_tokens", "streams", "cost"), [(0, 0, 2), (0, 12, 2), (40, 0, 2), (40, 40, 3)])
def test_a_request_that_kills_in_decode_is_found(mode, after_tokens, streams, cost):
    async def scenario(world):
        for node in await world.start(*FLEET):
            kill_in_decode(node, after_tokens)
        bystanders = [world.call(max_tokens=200) for _ in range(streams)]
        await world.call([LATE], max_tokens=200).fails(500)
        for call in bystanders:
            await call.succeeds()
        assert 2 <= dead(world) <= cost

    simulate(scenario, disaggregate=mode)


@MODES
@pytest.mark.parametrize("max_crashes", [1, 2])
@pytest.mark.parametrize(("prompts", "n"), [(1, 1), (2, 1), (6, 3)])
def test_a_stream_that_goes_on_well_outlives_any_number_of_kills(mode, max_crashes, prompts, n):
    async def scenario(world):
        await world.start("context-0", "generation-0", "generation-1")
        batch = Batch(world, [[1000 + index] for index in range(prompts)], max_tokens=600, n=n)
        for _ in range(12):
            before = batch.progress
            await world.until(lambda: all(now > then + 18 for now, then in zip(batch.progress, before, strict=True)))  # noqa: B023
            for node in busy(world):  # all at once, wherever its prompts are
                node.kill()
                world.spawn(node.name)
        await batch.succeeds()

    simulate(scenario, disaggregate=mode, max_crashes=max_crashes)


@MODES
def test_streams_that_meet_two_kills_in_a_row_together_are_served(mode):
    async def scenario(world):
        await world.start("context-0", "generation-0", step_seconds=0.02)
        calls = [world.call(max_tokens=100) for _ in range(8)]
        for tokens in (30, 5):
            mark = len(calls[0].tokens[0]) + tokens
            await world.until(lambda: len(calls[0].tokens[0]) >= mark)  # noqa: B023
            for node in list(world.nodes.values()):
                node.kill()
                world.spawn(node.name, node.script)
        for call in calls:
            await call.succeeds()

    simulate(scenario, disaggregate=mode)


def test_two_calls_whose_prompts_were_on_the_same_two_workers_are_told_apart():
    async def scenario(world):
        await world.start("generation-0", "generation-1", ignored_prompts=(555, POISON))
        innocent, poison = (Batch(world, [[first, 1000 + index] for index in range(6)]) for first in (555, POISON))
        await asyncio.sleep(0.5)
        assert [len(node.engine.jobs) for node in busy(world)] == [6, 6]
        for node in busy(world):
            node.script.ignored_prompts = (555,)
        await world.start("generation-2", "generation-3")
        await poison.fails(500)
        await innocent.succeeds()
        assert dead(world) == 3

    simulate(scenario)


def test_a_refusal_binds_one_caller_and_doubles_up_to_the_retention():
    async def scenario(world):
        async def send(prompt, caller="a"):
            for node in list(world.nodes.values()):
                if node.life.done():
                    world.spawn(node.name)
            await asyncio.sleep(1)
            return await world.call(prompt, caller, digest="same").ended()

        await world.start("generation-0", "generation-1")
        for seconds in (60, 120, 240, 300, 300):
            assert (await send([POISON])).request.error.retry_after == seconds
            await asyncio.sleep(seconds - 5)
            await (await send([2000], caller="b")).succeeds()
            assert 0 < (await send([POISON])).request.error.retry_after < 5
            assert dead(world) == 0
            await asyncio.sleep(5)
        await asyncio.sleep(300)
        assert (await send([POISON])).request.error.retry_after == 60
        await asyncio.sleep(60)
        await (await send([2000])).succeeds()

    simulate(scenario, retention_seconds=300, hang_seconds=100)


def test_poison_whose_client_gives_up_and_sends_it_again_costs_two_workers():
    async def scenario(world):
        await world.start("generation-0")
        first = world.call([POISON], digest="poison")
        await world.until(lambda: dead(world))
        await asyncio.sleep(1)
        first.request.end(RequestError(499, "the client went away"))
        await world.start("generation-1", "generation-2")
        await world.call([POISON], digest="poison").fails(500)
        assert dead(world) == 2

    simulate(scenario)


@pytest.mark.parametrize("seed", range(12))
def test_among_random_kills_and_killers_only_the_killers_are_refused(seed):
    """Each fault comes when the requests have got over the last, as blame cannot be certain otherwise."""

    async def scenario(world):
        rng, innocents = world.rng, []
        await world.start(*rng.sample(FLEET, rng.randint(3, 6)), step_seconds=0.02)

        def add_innocents():
            for _ in range(rng.randint(0, 3)):
                prompts = [rng.choices(range(1000, 9000), k=20) for _ in range(rng.choice([1, 1, 2, 5]))]
                options = {
                    "max_tokens": rng.choice([1, 5, 100]),
                    "n": rng.choice([1, 1, 2]),
                    "caller": rng.choice("ab"),
                }
                innocents.extend(
                    Batch(world, prompts, digest=str(prompts), **options) for _ in range(rng.choice([1, 3]))
                )

        for turn in range(6):
            add_innocents()
            await asyncio.sleep(rng.choice([0, 0.01, 0.05, 0.5]))
            if rng.random() < 0.5:
                node = rng.choice(busy(world) or list(world.nodes.values()))
                rng.choice([node.kill, node.engine.crash])()
            else:
                prompts = rng.choice([[[POISON]], [[POISON]] * 4, [[2000], [POISON], [3000]]])
                has_company = any(0 in each.progress for each in innocents)
                if rng.random() < 0.5:
                    kill_whole_workers(world)
                for poison in [Batch(world, prompts, digest=f"poison {turn}") for _ in range(rng.choice([1, 5]))]:
                    await poison.fails(500)
                await asyncio.sleep(0.3)
                # One more only where another call's untried prompts may have been on the same two workers.
                assert dead(world) in ((2, 3) if has_company else (2,))
            await asyncio.sleep(0.3)
            await world.start(*(name for name, node in world.nodes.items() if node.life.done()), step_seconds=0.02)
            marks = [
                (call, min(len(call.tokens[0]) + 17, len(call.expected[0])))
                for each in innocents
                for call in each.calls
            ]
            await world.until(lambda: all(len(call.tokens[0]) >= mark or call.request.error for call, mark in marks))  # noqa: B023
        for batch in innocents:
            await batch.succeeds()
        await world.assert_nothing_is_held(11)
        assert not world.router.pool.suspects._trials

    simulate(scenario, seed, disaggregate=["always", "auto"][seed % 2])
