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
