"""What two engines that step together make of each other's reports."""

import msgspec
import pytest

from baton.scheduling.fit import StepWork
from tests.support.step_bench import Bench, log_of

pytestmark = pytest.mark.thorough


def step_together(ranks, count):
    for _ in range(count):
        reports = [msgspec.msgpack.decode(msgspec.msgpack.encode(rank.scheduler.peers.report())) for rank in ranks]
        for rank, other in zip(ranks, reversed(reports), strict=True):
            rank.scheduler.peers.hear([other])
            rank.step()


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_a_rank_cuts_its_prefill_for_anothers_stream_and_both_learn_the_whole_step(mode):
    decoder, prefiller = ranks = Bench(mode=mode), Bench(mode=mode)
    learned = {rank: [] for rank in ranks}
    for rank in ranks:
        rank.scheduler.fit.add_step = lambda work, seconds, rank=rank: learned[rank].append(work)
    decoder.submit(log_of([1, 2, 3], 100))
    step_together(ranks, 3)
    prefiller.submit(log_of([7] * 400, 1), first_token_target_seconds=1000)
    step_together(ranks, 6)

    assert {sum(step.values()) for step in prefiller.model.steps if step} == {26}
    assert learned[prefiller][0] == StepWork(26, 26 * 13, peer_tokens=1)
    assert learned[decoder][-5:] == learned[prefiller]


def test_flex_work_gives_way_to_another_ranks_prompt_and_keeps_the_pace_of_its_stream():
    flex, other = ranks = Bench(), Bench()
    flex.submit(log_of([7] * 590, 1), is_flex=True)
    job = other.submit(log_of([9] * 500, 20))
    while not other.outputs[job]:
        step_together(ranks, 1)
    assert not flex.model.steps
    step_together(ranks, 5)
    assert [sum(step.values()) for step in flex.model.steps] == [26] * 5


def test_a_ranks_streams_miss_no_step_of_the_group_when_a_fetch_begins():
    context, ranks, prompt = Bench(), (Bench(), Bench()), [7] * 100
    stream = ranks[0].submit(log_of([1, 2, 3], 100))
    step_together(ranks, 2)
    held = context.run(log_of(prompt), hold=True)
    job = ranks[0].submit(log_of(prompt, earlier=[context.tokens(held)]), handle=context.handles[held])
    step_together(ranks, 8)
    assert (len(ranks[0].tokens(stream)), len(ranks[0].tokens(job))) == (10, 3)


def test_a_request_that_cannot_start_does_not_cut_the_groups_prefill():
    full, other = ranks = Bench(), Bench()
    for _ in range(17):  # one more than a rank runs at once
        full.submit(log_of([1], 100), waited_seconds=60)
    step_together(ranks, 2)
    assert len(full.scheduler.waiting) == 1
    assert other.scheduler.peers.load.most_seconds == full.scheduler.gaps.pace
