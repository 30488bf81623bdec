import copy
import random
from collections import Counter
from dataclasses import replace
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import default_pace
from baton.scheduling.holdings import Directory
from baton.scheduling.placement import Plan, place
from baton.scheduling.views import Demand, Policy, Snapshot, WorkerView

COST = CostModel(step=0.035, prefill_token=2e-3, prefill_attention=4e-7, decode_stream=2e-3, transfer_token=1e-5)
BLOCK = 128
CACHE = CacheShape(BLOCK)
LONG, SHORT, TINY = (Demand(tokens, max_tokens=96) for tokens in (1200, 100, 30))
AUTO, ALWAYS = Policy(), Policy(always_disaggregate=True)


def view(slot: int, is_context: bool, **load: Any) -> WorkerView:
    return WorkerView(slot, is_context, COST, default_pace(COST), CACHE, 50_000, 64, **load)


def context(slot: int = 0, **load: Any) -> WorkerView:
    return view(slot, True, **load)


def generation(slot: int = 1, **load: Any) -> WorkerView:
    return view(slot, False, **load)


def with_cost(worker: WorkerView, **terms: float) -> WorkerView:
    return replace(worker, cost=replace(COST, **terms))


def decide(
    demand: Demand, workers: list[WorkerView], policy: Policy = AUTO, held: dict[int, int] | None = None, seed: int = 0
) -> Plan | None:
    """`held` gives the leading blocks of the prompt that each slot has."""
    directory = Directory()
    for slot, blocks in (held or {}).items():
        directory.cached.store(slot, range(blocks))
    holdings = directory.look_up(range(demand.known_tokens // BLOCK))
    return place(demand, holdings, Snapshot(workers), policy, random.Random(seed))


def planned(demand: Demand, workers: list[WorkerView], *args: Any, **kwargs: Any) -> Plan:
    plan = decide(demand, workers, *args, **kwargs)
    assert plan
    return plan


def route(plan: Plan) -> tuple[int, int]:
    return (plan.context or plan.generation).slot, plan.generation.slot


@pytest.mark.parametrize("streams", [0, 2, 12, 30])
@pytest.mark.parametrize("demand", [LONG, SHORT, TINY])
def test_among_like_workers_the_roles_change_nothing_while_prefill_fits_the_gap(demand: Demand, streams: int) -> None:
    for other in (0, 5, 20):
        split, plain = ([view(0, role, streams=other), generation(streams=streams)] for role in (True, False))
        if other != streams:
            assert route(planned(demand, split)) == route(planned(demand, plain))


def test_a_worker_whose_gap_has_no_room_for_prefill_gets_its_requests_handed_over() -> None:
    tight = [replace(each, gap_target=0.06) for each in (context(), generation(streams=2))]
    slow_decoder = with_cost(tight[0], step=0.1)

    plan = planned(LONG, [slow_decoder, tight[1]])

    assert (route(plan), plan.reason) == ((0, 1), "protects_streams")


def test_unlike_workers_each_do_what_they_are_good_at_unless_the_link_is_too_slow() -> None:
    prefiller, decoder = with_cost(context(), prefill_token=1e-3), with_cost(generation(), step=0.017)

    assert route(planned(LONG, [prefiller, decoder])) == (0, 1)
    assert route(planned(LONG, [prefiller, with_cost(decoder, step=0.017, transfer_token=1e-3)])) == (0, 0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("slowdown", "counts_of_the_first"), [(1.0, {4}), (2.0, {0, 1, 2})])
def test_a_burst_is_divided_evenly_unless_workers_differ_by_more_than_noise(seed, slowdown, counts_of_the_first):
    """The fits are those of two equal cores, which had run different steps."""
    first = with_cost(context(noise=0.1), step=0.037, prefill_token=3.95e-3, decode_stream=9.2e-3)
    second = with_cost(generation(noise=0.1), step=0.052, prefill_token=3.35e-3, decode_stream=3.4e-3)
    first.cost, demand = first.cost.scaled(slowdown), Demand(1000, 128)
    for position in range(8):
        worker = planned(demand, [first, second], seed=8 * seed + position).generation
        worker.streams, worker.prefill_tokens = worker.streams + 1, worker.prefill_tokens + 1000

    assert first.streams in counts_of_the_first


def test_always_hands_off_unless_transfers_fail() -> None:
    assert route(planned(TINY, [context(), generation()], ALWAYS)) == (0, 1)
    assert planned(TINY, [context(), generation(can_transfer=False)], ALWAYS).reason == "transfers_failing"


def test_a_prefix_is_fetched_only_where_that_beats_computing() -> None:
    full = generation(0, streams=64)
    plans = [planned(LONG, [full, with_cost(generation(), transfer_token=each)], held={0: 9}) for each in (1e-5, 1e-2)]

    assert [(plan.prefix.source, plan.prefill_tokens) for plan in plans] == [(full, 1200 - 9 * BLOCK), (None, 1200)]


def test_a_tight_first_token_target_gives_up_a_cached_prefix() -> None:
    workers, demand = [generation(0, prefill_tokens=2500), generation(can_pin=False)], Demand(700, 96)

    assert route(planned(demand, workers, held={0: 5})) == (0, 0)
    assert route(planned(demand, workers, Policy(first_token_target=2), held={0: 5})) == (1, 1)


def test_the_winner_and_the_runner_up_are_kept_with_their_terms() -> None:
    winner, runner_up = planned(LONG, [generation(0), generation(streams=8)]).best

    assert (winner.decoder.slot, runner_up.decoder.slot) == (0, 1)
    assert winner.score == sum(winner.terms) < runner_up.score
    assert winner.terms.decode == pytest.approx(96 * 0.037)


@pytest.mark.parametrize("fleet_size", [4, 1000])
def test_a_next_turn_returns_to_its_history(fleet_size: int) -> None:
    workers = [
        context(can_pin=False),
        *(generation(slot, streams=3 * (slot == 2), can_pin=False) for slot in range(1, fleet_size)),
    ]
    held = dict.fromkeys(range(fleet_size), 1) | {2: 9}

    plans = [planned(Demand(1400, 96), workers, held=held, seed=seed) for seed in range(5)]

    assert {(plan.context, plan.generation.slot, plan.prefill_tokens) for plan in plans} == {
        (None, 2, 1400 - 9 * BLOCK)
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_hand_off_to_a_worker_that_has_never_fetched_is_not_free(seed: int) -> None:
    fleet = [context(0), generation(1), with_cost(generation(2), transfer_token=0.0)]

    assert route(planned(LONG, fleet, ALWAYS, held={0: 8, 1: 8}, seed=seed)) == (0, 1)


def test_a_worker_tries_its_first_fetch_of_a_prefix_however_slow_the_others_are() -> None:
    fleet = [with_cost(context(0), transfer_token=0.0), with_cost(generation(1), transfer_token=0.1)]

    assert planned(LONG, fleet, ALWAYS, held={1: 8}).prefix.source is fleet[1]


def test_a_long_queue_outweighs_a_cached_prefix() -> None:
    workers = [generation(0, streams=20, prefill_tokens=20_000), generation(1, streams=1)]

    assert planned(LONG, workers, held={0: 9}).generation.slot == 1


def test_a_wholly_cached_prompt_still_computes_its_last_block() -> None:
    assert planned(Demand(2 * BLOCK, 1), [generation()], held={1: 2}).prefill_tokens == BLOCK


def test_routers_with_one_snapshot_do_not_stampede() -> None:
    workers = [generation(slot, streams=1) for slot in range(40)]
    held = dict.fromkeys(range(20), 9)

    chosen = Counter(planned(LONG, workers, held=held, seed=seed).generation.slot for seed in range(200))

    assert set(chosen) <= set(held)
    assert max(chosen.values()) <= 40


def test_the_one_worker_with_room_is_found_in_a_large_fleet() -> None:
    workers = [generation(slot, streams=0 if slot == 437 else 64) for slot in range(1000)]

    assert planned(SHORT, workers).generation.slot == 437


def test_nothing_is_prefilled_that_has_no_room_to_decode() -> None:
    full = generation(kv_tokens=49_900, streams=5)

    assert decide(LONG, [context(), full], ALWAYS) is None
    assert decide(LONG, []) is None


def test_a_family_shares_its_whole_blocks_and_waits_for_room_for_all() -> None:
    family = Demand(prompt_tokens=2 * BLOCK + 100, max_tokens=96, choices=4)

    assert family.room(CACHE) == (2 + 4 * 2) * BLOCK
    assert decide(family, [generation(streams=61)]) is None
    assert family.could_fit(generation(streams=61))
    assert not Demand(10, 10, choices=65).could_fit(generation())


loads = st.fixed_dictionaries(
    {
        "is_context": st.booleans(),
        "can_transfer": st.booleans(),
        "streams": st.integers(0, 64),
        "kv_tokens": st.integers(0, 50_000),
        "prefill_tokens": st.integers(0, 5000),
    }
)
demands = st.builds(Demand, st.integers(1, 30_000), st.integers(1, 2000), st.integers(1, 8), may_transfer=st.booleans())


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(loads, max_size=20), demands, st.booleans())
def test_a_plan_fits_and_changes_nothing(fleet: list[dict[str, Any]], demand: Demand, always: bool) -> None:
    def has_room(worker: WorkerView) -> bool:
        return worker.kv_tokens + demand.room(CACHE) <= 50_000 and worker.streams + demand.choices <= 64

    workers = [view(slot, **load) for slot, load in enumerate(fleet)]
    before = copy.deepcopy(workers)

    plan = decide(demand, workers, Policy(always), held={0: 3, 25: 9})

    assert workers == before
    if plan is None:
        assert always or not any(has_room(worker) for worker in workers if not worker.is_context)
        return
    assert has_room(plan.generation)
    assert 1 <= plan.prefill_tokens <= demand.prompt_tokens
    if plan.context:
        assert plan.context.is_context and not plan.generation.is_context
        assert demand.may_transfer and plan.context.can_transfer and plan.generation.can_transfer
        assert plan.context.kv_tokens + demand.room(CACHE, decodes=False) <= 50_000
