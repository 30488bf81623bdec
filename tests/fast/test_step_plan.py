"""Which prefills a step carries, and how much of them."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.scheduling.cost import MIN_CHUNK_TOKENS, CostModel
from baton.scheduling.deadlines import GapTargets, default_first_token_target, default_pace, prefill_budget
from baton.scheduling.lone_steps import MAX_LONE_STEP_SECONDS, LoneSteps
from baton.scheduling.step_plan import OVERDUE_PERIOD, Prefill, StepPlanner, Streams
from baton.simulate.profile import h100_estimate

COST = CostModel(step=0.04, prefill_token=1 / 512, decode_stream=0.0025)
FOUR = Streams(4, 400)  # they take 0.05 s
GAP = 0.3  # which leaves 128 tokens of prefill
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def prompt(name, tokens, waited=0.0, target=None, **more):
    return Prefill(name, 0, tokens, waited, target or default_first_token_target(COST, tokens), **more)


def plan(*prefills, streams=FOUR, noise=0.0, planner=None, most_tokens=10_000):
    return (planner or StepPlanner()).plan(prefills, streams, COST, GAP + 1e-6, noise, most_tokens)


def first(*prefills, **options):
    return plan(*prefills, **options)[0][0]


def test_the_earliest_deadline_goes_first_and_the_next_fills_the_step():
    assert plan(prompt("long", 1200), prompt("short", 100)) == [("short", 100), ("long", 28)]
    assert first(prompt("long", 1200, waited=4.0, target=7.0), prompt("short", 100, target=4.0)) == "long"


def test_a_prompt_that_is_late_anyway_lets_those_pass_that_can_be_on_time():
    assert first(prompt("late", 100, waited=60), prompt("new", 1200)) == "new"
    assert first(prompt("late", 200, waited=60), prompt("later", 200, waited=90)) == "later"


def test_one_long_prompt_is_given_up_to_save_two_short_ones():
    prefills = prompt("long", 512, target=1.3), prompt("a", 128, target=1.4), prompt("b", 128, target=1.45)
    assert first(*prefills) == "a"


def test_an_overdue_prompt_gets_its_share_of_the_steps_under_any_load():
    planner, prefills = StepPlanner(), (prompt("overdue", 5000, waited=600), prompt("new", 500))
    assert [first(*prefills, planner=planner) for _ in range(3 * OVERDUE_PERIOD)].count("overdue") == 3


def test_what_follows_a_first_token_in_its_step_does_not_make_it_late():
    assert plan(prompt("due", 32, target=0.1751), prompt("long", 1200)) == [("due", 32), ("long", 32)]


def test_a_noisy_worker_keeps_further_below_the_gap_target():
    assert [plan(prompt("long", 1200), noise=noise)[0][1] for noise in (0, 0.125)] == [128, 76]


@pytest.mark.parametrize(("waited", "tokens"), [(0.0, 128), (0.4249, 64), (5.0, 20)])
def test_a_stream_that_has_waited_for_a_hand_off_leaves_only_the_rest_of_its_gap(waited, tokens):
    streams = Streams(4, 400, GapTargets(GAP, 2 * GAP).slack(0.0, waited))
    assert plan(prompt("long", 1200), streams=streams) == [("long", tokens)]


@pytest.mark.parametrize(
    ("lead", "waited", "tokens"), [(9.0, 0, 128), (9.0, 60, 281), (-1.5, 60, 281), (-1.6749, 60, 192), (-9.0, 60, 128)]
)
def test_a_step_outlasts_the_pace_only_for_a_late_prompt_and_while_no_stream_is_far_behind(lead, waited, tokens):
    streams = Streams(4, 400, GapTargets(GAP, 2 * GAP).slack(lead))
    assert plan(prompt("long", 1200, waited), streams=streams) == [("long", tokens)]


def test_a_gap_target_that_was_given_bounds_every_step():
    assert GapTargets.of(COST, 0.2).slack(9.0) == 0.2


def test_a_lone_prompts_steps_grow_with_the_time_since_requests_overlapped():
    steps = LoneSteps()
    assert steps.seconds(COST, 0.0, is_alone=True) == MAX_LONE_STEP_SECONDS
    assert steps.seconds(COST, 10.0, is_alone=False) == 0
    later = [steps.seconds(COST, now, is_alone=True) for now in (12.0, 18.0, 1000.0)]
    assert later == pytest.approx([0.4, 0.8, MAX_LONE_STEP_SECONDS])


def test_a_priority_holds_back_only_its_own_callers_prompts():
    urgent = prompt("urgent", 1200, caller="a", priority=-1000)
    assert first(urgent, prompt("short", 100, caller="a")) == "urgent"
    assert first(urgent, prompt("short", 100, caller="b")) == "short"


def test_a_strict_first_token_target_passes_another_caller_only_if_that_stays_on_time():
    strict = prompt("strict", 512, caller="a", own_target_seconds=1.3)
    assert first(strict, prompt("other", 512, caller="b", target=3.0)) == "strict"
    assert first(strict, prompt("other", 600, caller="b", target=2.0)) == "other"


def test_a_target_that_cannot_be_met_gains_nothing():
    assert first(prompt("greedy", 512, caller="a", own_target_seconds=0.001), prompt("other", 100)) == "other"


def test_a_patient_prompt_lets_others_pass():
    assert first(prompt("patient", 100, own_target_seconds=60), prompt("long", 1200)) == "long"


@pytest.mark.parametrize(("slack", "target", "tokens"), [(0.1751, 60, 64), (5.0, 60, 128), (0.1751, 3.0, 128)])
def test_a_streams_own_pace_shortens_steps_unless_it_is_ahead_or_another_caller_would_be_late(slack, target, tokens):
    streams = Streams(4, 400, slack={"a": slack})
    assert plan(prompt("other", 1200, caller="b", target=target), streams=streams) == [("other", tokens)]


prompts = st.lists(st.tuples(st.integers(1, 600), st.floats(0, 6)), min_size=1, max_size=5)


@seeded
@given(prompts, st.integers(0, 200), st.integers(1, 500))
def test_a_step_makes_progress_within_its_budget(sizes, streams, most_tokens):
    prefills = [prompt(position, *size) for position, size in enumerate(sizes)]
    planned = plan(*prefills, streams=Streams(streams, 0), most_tokens=most_tokens)
    assert all(tokens == sizes[position][0] for position, tokens in planned[:-1])
    assert 0 < planned[-1][1] <= sizes[planned[-1][0]][0]
    total = sum(tokens for _, tokens in planned)
    assert total <= most_tokens
    assert COST.prefill_seconds(total) <= prefill_budget(COST, GAP + 1e-6, 0, streams, 0) + 1e-9


def test_a_fit_that_overprices_prefill_still_runs_chunks_that_can_correct_it():
    wrong = CostModel(step=0.1, prefill_attention=1.0)
    planned = StepPlanner().plan([Prefill("deep", 1000, 500, 0.0, 60.0)], Streams(0, 0), wrong, GAP, 0.1, 2048)
    assert planned == [("deep", MIN_CHUNK_TOKENS)]


@seeded
@given(prompts)
def test_no_other_order_has_more_prompts_on_time(sizes):
    def on_time(order):
        ends = itertools.accumulate(each.work(COST) * GAP / (GAP - 0.05) for each in order)
        return sum(0.05 + end <= each.slack(strictly=False) for end, each in zip(ends, order, strict=True))

    prefills = [prompt(position, *size) for position, size in enumerate(sizes)]
    best = max(itertools.permutations(prefills), key=on_time)
    chosen = prefills[first(*prefills)]
    rest = itertools.permutations(each for each in prefills if each is not chosen)
    assert max(on_time((chosen, *others)) for others in rest) == on_time(best)


@seeded
@given(st.floats(0.2, 5), st.integers(0, 10_000))
def test_a_chunk_is_the_most_tokens_that_fit(seconds, known):
    cost = CostModel(prefill_token=2e-3, prefill_attention=4e-7)
    tokens = cost.chunk_tokens(seconds, known)
    assert cost.prefill_seconds(tokens, known) - 1e-9 <= seconds < cost.prefill_seconds(tokens + 1, known) + 1e-9


def test_the_defaults_keep_a_gpu_busy():
    cost = h100_estimate().generation.cost
    assert (default_pace(cost), default_first_token_target(cost, 10)) == (0.1, 0.2)
    assert cost.chunk_tokens(prefill_budget(cost, 0.1, 0.05, 128, 128 * 2000), 0) > 1024
    assert cost.chunk_tokens(prefill_budget(cost, 0.001, 0.05, 128, 128 * 2000), 0) > 128
