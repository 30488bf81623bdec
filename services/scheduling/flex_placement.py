"""Where a flex request goes. It runs whole on one worker, and neither hands off nor fetches: those cost others time."""

import random

from baton.scheduling.cost import MAX_SLICE_SECONDS, CostModel
from baton.scheduling.holdings import Holdings
from baton.scheduling.like_costs import LikeCosts
from baton.scheduling.placement import SAMPLE, Plan
from baton.scheduling.score import WORK_PRICE, Prefix
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS, Demand, Snapshot, WorkerView

# A worker with this much flex prefill stays busy until the router hears from it. More would only bind work to it early.
_BACKLOG_SECONDS = 2 * MAX_SLICE_SECONDS


def place_flex(demand: Demand, holdings: Holdings, fleet: Snapshot, rng: random.Random) -> Plan | None:
    """The plan that is done soonest, at the usual price for work. None while no worker with room lacks flex work."""
    holders = [*holdings.cached.best_slots(SAMPLE), *([holdings.pending.slot] if holdings.pending else ())]
    workers = rng.sample(fleet.workers, min(len(fleet.workers), 2 * SAMPLE))
    workers += [fleet.by_slot[slot] for slot in holders if slot in fleet.by_slot]
    plans = [plan for worker in workers if _has_room(plan := _on(worker, demand, holdings), demand)]
    if all(_backlog_seconds(plan.generation) > _BACKLOG_SECONDS for plan in plans):
        return None
    costs = LikeCosts(demand.known_tokens)
    return min(plans, key=lambda plan: _score(plan, demand, costs.of(plan.generation)))


def flex_room(plan: Plan, demand: Demand) -> int:
    """Leaves out a cached prefix, which the lines of a batch often share. If that is too little, the engine waits."""
    cache = plan.generation.cache
    return demand.room(cache) - cache.room(plan.prefix.tokens) if plan.prefix.tokens else demand.room(cache)


def _on(worker: WorkerView, demand: Demand, holdings: Holdings) -> Plan:
    blocks = holdings.cached.blocks(worker.slot)
    if holdings.pending and holdings.pending.slot == worker.slot:  # the engine takes flex prompts in their order
        blocks = holdings.pending_blocks
    tokens = min(blocks, (demand.known_tokens - 1) // worker.block_size) * worker.block_size
    return Plan(None, worker, demand.known_tokens - tokens, "flex", Prefix(tokens))


def _has_room(plan: Plan, demand: Demand) -> bool:
    worker = plan.generation
    taken = worker.kv_tokens + worker.flex.kv_tokens
    fits = flex_room(plan, demand) <= worker.kv_total_tokens - taken or (demand.choices == 1 and not taken)
    return fits and worker.streams + worker.flex.streams + demand.choices <= worker.max_streams


def _backlog_seconds(worker: WorkerView) -> float:
    return worker.flex.prefill_tokens * worker.cost.prefill_token


def _score(plan: Plan, demand: Demand, cost: CostModel) -> float:
    worker = plan.generation
    ahead = (worker.flex.prefill_tokens + worker.prefill_tokens) * cost.prefill_token
    step = cost.decode_seconds(worker.streams + worker.flex.streams, worker.kv_tokens + worker.flex.kv_tokens)
    decode = min(demand.max_tokens - demand.earlier_tokens, RESERVED_OUTPUT_TOKENS) * step
    return ahead + decode + WORK_PRICE * cost.prefill_seconds(plan.prefill_tokens, plan.prefix.tokens)
