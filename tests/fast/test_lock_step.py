"""Ranks that step together: their cost fit, their step plan, placement on them, and their simulation."""

import random
from dataclasses import astuple, replace
from statistics import mean

import pytest

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.fit import CostFit, StepWork
from baton.scheduling.holdings import Holdings
from baton.scheduling.lock_step import GroupLoad, RankLoad, together
from baton.scheduling.placement import place
from baton.scheduling.step_plan import Prefill, StepPlanner, Streams
from baton.scheduling.views import Demand, Policy, Snapshot, WorkerView
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Request

COST = CostModel(step=0.02, prefill_token=1e-4, decode_stream=2e-4, transfer_token=1e-6, peer_token=2e-5)
GAP = 0.1
ALONE = WorkerProfile(replace(COST, peer_token=0), GAP, 64, kv_total_tokens=400_000, max_streams=128)
RANK = replace(ALONE, cost=COST, group_size=4)


def fitted(steps):
    fit = CostFit()
    for works in steps:
        fit.add_step(together(works, fit.model), together(works, COST).seconds(COST))
        fit.refit()
    return fit.model


CALIBRATION = [[StepWork(tokens, 0, streams)] * 4 for tokens, streams in ((32, 0), (2048, 0), (0, 1), (0, 8))]


def test_calibration_alone_prices_a_step_as_if_every_rank_prefilled():
    cost = fitted(CALIBRATION)
    assert (cost.prefill_token, cost.peer_token) == pytest.approx((1e-4 + 3 * 2e-5, 0), abs=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_uneven_steps_tell_a_ranks_own_cost_from_that_of_its_peers(seed):
    rng = random.Random(seed)
    uneven = [[StepWork(rng.choice((0, 0, 300, 900)), 0, rng.randint(1, 60)) for _ in range(4)] for _ in range(80)]
    expected = replace(COST, transfer_token=0)
    assert astuple(fitted(CALIBRATION + uneven)) == pytest.approx(astuple(expected), rel=0.05, abs=1e-9)


def planned_work(own, ranks):
    cost, streams = GroupLoad.of(ranks, COST).plan_inputs(COST, Streams(own.streams, own.context_tokens))
    prefills = [Prefill("prompt", 0, own.prefill_tokens, 0.0, 1000.0)] if own.prefill_tokens else []
    tokens = sum(tokens for _, tokens in StepPlanner().plan(prefills, streams, cost, GAP, 0.0, 100_000))
    return StepWork(tokens, 0, own.streams, own.context_tokens)


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_plan_apart_fill_a_step_that_keeps_the_pace(seed):
    rng = random.Random(seed)
    ranks = [RankLoad(rng.choice((0, 5, 60)), 0, rng.choice((0, 9000))) for _ in range(rng.randint(0, 6))]
    ranks += [RankLoad(0, 0, 9000), RankLoad(30, 0, 0)]
    seconds = together([planned_work(rank, ranks) for rank in ranks], COST).seconds(COST)
    assert 0.8 * GAP < seconds <= GAP + 60 * COST.peer_token


@pytest.mark.parametrize("urgent", [{"most_seconds": 0.06}, {"slack": 0.06}])
def test_a_rank_cuts_its_prefill_for_an_urgent_stream_of_another(urgent):
    ranks = [RankLoad(0, 0, 9000), RankLoad(1, 0, 0, **urgent)]
    assert together([planned_work(rank, ranks) for rank in ranks], COST).seconds(COST) == pytest.approx(0.06, rel=0.01)


def view(slot, group="", is_context=False, **load):
    return WorkerView(slot, is_context, COST, GAP, CacheShape(64), 400_000, 128, lock_step_id=group, **load)


def route(workers):
    plan = place(Demand(2000, 300), Holdings(), Snapshot(workers), Policy(first_token_target=2), random.Random(0))
    return (plan.context or plan.generation).slot, plan.generation.slot


def split_fleet(group, backlog=0):
    ranks = (view(slot, group, streams=20 + slot) for slot in range(1, 9))
    return [view(0, is_context=True, prefill_tokens=backlog), *ranks]


def test_a_group_gets_its_requests_handed_over_where_separate_workers_would_not():
    assert route(split_fleet("a")) == (0, 1)
    assert len(set(route(split_fleet("")))) == 1


def test_a_group_prefills_for_itself_where_its_measured_costs_say_so():
    assert route([view(0, is_context=True), view(1, "a"), view(2, "a", kv_tokens=64)])[0] != 0  # it has no streams
    slow_link = [replace(each, cost=replace(COST, transfer_token=1e-3)) for each in split_fleet("a")]
    assert len(set(route(slow_link))) == 1


@pytest.mark.parametrize(("gap_target", "prefiller"), [(2 * GAP, 1), (GAP, 0)])
def test_a_group_saves_a_first_token_unless_that_stalls_the_hand_offs_under_way(gap_target, prefiller):
    workers = [replace(each, pace=GAP, gap_target=gap_target) for each in split_fleet("a", backlog=25_000)]
    assert route(workers) == (prefiller, 1)


def test_a_prompt_joins_the_group_that_is_prefilling_anyway_on_another_rank():
    workers = [view(slot, "ab"[slot // 2], streams=40, prefill_tokens=3000 * (slot == 2)) for slot in range(4)]
    assert route(workers) == (3, 3)


def test_one_slow_fetch_does_not_keep_hand_offs_from_a_rank():
    workers = split_fleet("a")
    workers[1] = replace(workers[1], cost=replace(COST, transfer_token=1e-3))
    assert route(workers) == (0, 1)


def test_the_lightest_rank_gets_the_stream_whatever_the_ranks_have_fitted():
    workers = [view(slot, "a", streams=30 - slot) for slot in range(4)]
    workers[1].cost = COST.scaled(0.8)
    assert route(workers) == (3, 3)


def simulate(requests, generation=RANK, context=0, workers=4, always=False):
    profile = Profile("test", ALONE, generation, overlaps_transfers=True)
    cluster = Cluster(profile, context, workers, Policy(always, 2.0), block_size=64)
    jobs = cluster.replay(requests)
    assert {(each.streams, each.kv_tokens, each.prefill_tokens) for each in cluster.fleet.workers} == {(0, 0, 0)}
    return jobs


def test_a_prefill_stalls_the_streams_of_other_ranks_but_only_up_to_the_gap_target():
    requests = [Request(0, 10, 200), Request(1, 20_000, 1)]
    (stream, prompt), (bystander, _) = simulate(requests), simulate(requests, ALONE)
    assert stream.plan.generation is not prompt.plan.generation
    assert (stream.longest_gap, bystander.longest_gap) == pytest.approx((GAP, 0.0202), rel=0.01)


def test_ranks_that_prefill_together_share_the_step():
    (alone,), four = (simulate([Request(0, 1000, 1)] * count) for count in (1, 4))
    assert alone.first_token_seconds == pytest.approx(0.02 + 0.1)
    assert [job.first_token_seconds for job in four] == pytest.approx([0.02 + 0.1 + 3 * 0.02] * 4)


@pytest.mark.parametrize("context", [2, 3])
def test_auto_finds_that_a_hand_off_pays_for_a_noisy_group(context):
    rng = random.Random(context)
    requests = [Request(rng.uniform(0, 30), rng.randint(500, 3500), 100) for _ in range(180)]
    noisy = replace(RANK, noise=0.05)

    def token_seconds(jobs):
        return mean(job.finished_at - job.first_token_at for job in jobs) / 99

    auto, always = (simulate(requests, noisy, context, always=each) for each in (False, True))
    assert mean(bool(job.plan.context) for job in auto) > 0.85
    assert token_seconds(auto) < 1.15 * token_seconds(always) < 0.7 * token_seconds(simulate(requests, noisy))
