import copy
import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.scheduling import placement
from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.placement import Demand, Plan, Policy, Snapshot, WorkerView, place
from baton.scheduling.prefix_index import PrefixIndex

COST = CostModel(step=0.035, prefill_token=2e-3, prefill_attention=4e-7, decode_stream=2e-3, transfer_token=1e-5)
BLOCK = 128
CACHE = CacheShape(BLOCK)
LONG, SHORT, TINY = (Demand(tokens, max_tokens=96) for tokens in (1200, 100, 30))
AUTO, ALWAYS = Policy(), Policy(always_disaggregate=True)


def view(slot: int, is_context: bool, **load: Any) -> WorkerView:
    return WorkerView(slot, is_context, COST, COST.default_gap_target(), CACHE, 50_000, 64, **load)


def context(slot: int = 0, **load: Any) -> WorkerView:
    return view(slot, True, **load)


def generation(slot: int = 1, **load: Any) -> WorkerView:
    return view(slot, False, **load)


def behind_slow_link(worker: WorkerView) -> WorkerView:
    return replace(worker, cost=replace(COST, transfer_token=2e-4))


def decide(
    demand: Demand, workers: list[WorkerView], policy: Policy = AUTO, held: dict[int, int] | None = None, seed: int = 0
) -> Plan | None:
    """`held` gives the leading blocks of the prompt that each slot has."""
    index = PrefixIndex()
    for slot, blocks in (held or {}).items():
        index.store(slot, range(blocks))
    return place(
        demand, index.match(range(demand.known_tokens // BLOCK)), Snapshot(workers), policy, random.Random(seed)
    )


def planned(demand: Demand, workers: list[WorkerView], *args: Any, **kwargs: Any) -> Plan:
    plan = decide(demand, workers, *args, **kwargs)
    assert plan
    return plan


# reason: demand, workers, policy, blocks held, then the slots that prefill and decode
CASES: dict[str, tuple[Demand, list[WorkerView], Policy, dict[int, int], tuple[int, int]]] = {
    "generation_idle": (LONG, [context(), generation()], AUTO, {}, (1, 1)),
    "fits_gap": (TINY, [context(), generation(streams=2)], AUTO, {}, (1, 1)),
    "cached_on_generation": (LONG, [context(), generation(streams=2)], AUTO, {1: 8}, (1, 1)),
    "context_busy": (SHORT, [context(prefill_tokens=1200), generation(streams=2)], AUTO, {}, (1, 1)),
    "context_full": (LONG, [context(kv_tokens=49_500), generation(streams=2)], AUTO, {}, (1, 1)),
    "no_context_worker": (LONG, [generation(streams=2)], ALWAYS, {}, (1, 1)),
    "transfers_failing": (LONG, [context(), generation(streams=2, can_transfer=False)], ALWAYS, {}, (1, 1)),
    "protects_streams": (LONG, [context(), generation(streams=12)], AUTO, {}, (0, 1)),
    "slow_transfer": (LONG, [context(), behind_slow_link(generation(streams=12))], AUTO, {}, (0, 0)),
    "always": (TINY, [context(), generation()], ALWAYS, {}, (0, 1)),
    "short_output": (replace(LONG, max_tokens=3), [context(), generation(streams=12)], AUTO, {}, (0, 0)),
    "generation_busy": (SHORT, [context(), generation(streams=12)], AUTO, {}, (0, 0)),
    "context_idle": (LONG, [context(), context(2), generation(streams=2)], AUTO, {0: 1}, (0, 0)),
    "generation_full": (SHORT, [context(), generation(streams=64)], AUTO, {}, (0, 0)),
    "no_generation_worker": (LONG, [context()], ALWAYS, {}, (0, 0)),
}


@pytest.mark.parametrize("reason", CASES)
def test_each_reason_has_its_case(reason: str) -> None:
    demand, workers, policy, held, slots = CASES[reason]

    plan = planned(demand, workers, policy, held)

    assert (plan.reason, (plan.context or plan.generation).slot, plan.generation.slot) == (reason, *slots)


def test_every_reason_is_tested_and_documented() -> None:
    in_code = set(re.findall(r'(?<!")"([a-z_]+)"(?!")', Path(placement.__file__).read_text()))
    manual = (Path(__file__).parents[2] / "docs/placement.md").read_text()

    assert in_code == set(CASES)
    assert [reason for reason in CASES if f"| `{reason}` |" not in manual] == []


@pytest.mark.parametrize("fleet_size", [4, 1000])
def test_a_next_turn_returns_to_its_history(fleet_size: int) -> None:
    workers = [context(), *(generation(slot, streams=3 * (slot == 2)) for slot in range(1, fleet_size))]
    held = dict.fromkeys(range(fleet_size), 1) | {2: 9}

    plans = [planned(Demand(1400, 96), workers, held=held, seed=seed) for seed in range(5)]

    assert {(plan.context, plan.generation.slot, plan.prefill_tokens) for plan in plans} == {
        (None, 2, 1400 - 9 * BLOCK)
    }


def test_a_long_queue_outweighs_a_cached_prefix() -> None:
    workers = [generation(0, streams=20, prefill_tokens=20_000), generation(1, streams=1)]

    assert planned(LONG, workers, held={0: 9}).generation.slot == 1


def test_an_idle_generation_worker_does_not_redo_what_a_context_worker_has() -> None:
    plan = planned(LONG, [context(), generation()], held={0: 9, 1: 2})

    assert (plan.reason, plan.prefill_tokens) == ("protects_streams", 48)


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
    assert decide(LONG, [context(prefill_tokens=5000), full]) is None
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


def test_a_busy_holder_of_a_common_prefix_leaves_a_request_to_an_idle_context_worker():
    demand, busy = Demand(612, max_tokens=96), generation(streams=12, prefill_tokens=600)
    assert planned(demand, [context(), busy], held={1: 4}).generation.is_context
    assert planned(demand, [context(streams=1), busy], held={1: 4}).reason == "cached_on_generation"


def test_a_slow_link_still_carries_what_it_can_in_time():
    workers = [context(), behind_slow_link(generation(streams=12))]
    assert planned(Demand(600, max_tokens=96), workers).reason == "protects_streams"


def test_a_slow_transfer_is_avoided_on_the_generation_worker_when_the_context_worker_cannot_decode():
    workers = [context(kv_tokens=48_600), behind_slow_link(generation(streams=12))]
    plan = planned(Demand(1200, max_tokens=512), workers)
    assert (plan.reason, plan.context, plan.generation.slot) == ("slow_transfer", None, 1)


def test_a_slow_transfer_is_taken_when_no_worker_could_meet_the_first_token_target_alone():
    workers = [context(kv_tokens=48_600), behind_slow_link(generation(streams=12, prefill_tokens=20_000))]
    assert planned(Demand(1200, max_tokens=512), workers).reason == "protects_streams"
