"""Where a request goes: pure functions over a snapshot of the fleet, which the simulator runs unchanged."""

import heapq
import operator
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from baton.scheduling.deadlines import default_first_token_target
from baton.scheduling.holdings import Holdings
from baton.scheduling.score import Option, Prefix, Scorer
from baton.scheduling.views import Demand, Policy, Snapshot, WorkerView

# A fleet of over twice this size is sampled: this many of the prefix's best holders, and as many others.
SAMPLE = 8
# A worker that takes this many times as long as another to prefill may leave that to the other.
FAR_SLOWER = 1.5

_RANK = operator.itemgetter(0, 1)


@dataclass(frozen=True, slots=True)
class Plan:
    """`context` prefills and hands off to `generation`. Without `context`, `generation` does both."""

    context: WorkerView | None
    generation: WorkerView
    prefill_tokens: int  # to compute
    reason: str
    prefix: Prefix = Prefix(0)  # noqa: RUF009
    best: Sequence[Option] = ()  # the winner and the runner-up


def first_group(demand: Demand, fleet: Snapshot, policy: Policy) -> Demand:
    """Cuts the demand to as many choices as these workers could run at once when idle. The rest follow later."""
    decoders = _decoders(fleet, policy)
    prefillers = fleet.context if policy.always_disaggregate and fleet.context else decoders
    while demand.choices > 1 and not (
        any(demand.could_fit(worker) for worker in decoders)
        and any(demand.could_fit(worker, decodes=False) for worker in prefillers)
    ):
        demand = replace(demand, choices=(demand.choices + 1) // 2)
    return demand


def place(demand: Demand, holdings: Holdings, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
    """The plan with the lowest score, or None when no worker has room for the request now. Changes no state."""
    holders = _holders(holdings, fleet, rng)
    takers = [worker for worker in holders if worker.slot in fleet.by_slot]
    decoders = _candidates(_decoders(fleet, policy), takers, demand, rng, decodes=True)
    decoders = [worker for worker in decoders if worker is not demand.leaves]
    if not decoders:
        return None
    defaults = (default_first_token_target(worker.cost, demand.known_tokens) for worker in decoders)
    target = demand.own_first_token_target or policy.first_token_target or max(defaults)
    scorer = Scorer(demand, holdings, holders, decoders, target - demand.waited_seconds, fleet.groups)
    if not (options := _options(scorer, decoders, takers, demand, fleet, policy, rng)):
        return None
    best = heapq.nsmallest(2, options, key=_RANK)
    _, _, _, prefiller, decoder, prefix = best[0]
    reason = _reason(best[0], decoders, demand, fleet, policy)
    tokens = demand.known_tokens - prefix.tokens
    return Plan(None if prefiller is decoder else prefiller, decoder, tokens, reason, prefix, best)


def _decoders(fleet: Snapshot, policy: Policy) -> list[WorkerView]:
    return fleet.generation if policy.always_disaggregate and fleet.generation else fleet.workers


def _holders(holdings: Holdings, fleet: Snapshot, rng: random.Random) -> list[WorkerView]:
    start = rng.randrange(len(fleet.by_slot) or 1)
    slots = [*holdings.cached.best_slots(SAMPLE, start), *holdings.stored.best_slots(SAMPLE, start)]
    if holdings.pending:
        slots.append(holdings.pending.slot)
    return [fleet.holders[slot] for slot in dict.fromkeys(slots) if slot in fleet.holders]


def _candidates(
    workers: Sequence[WorkerView], holders: Sequence[WorkerView], demand: Demand, rng: random.Random, *, decodes: bool
) -> list[WorkerView]:
    """Workers with room, in random order, so that routers with one snapshot do not all make the same choice."""
    sample = rng.sample(workers, len(workers) if len(workers) <= 2 * SAMPLE else SAMPLE)
    if len(sample) == len(workers):
        return _with_room(sample, demand, decodes)
    roles, sampled = {worker.is_context for worker in sample}, {worker.slot for worker in sample}
    sample += [worker for worker in holders if worker.is_context in roles and worker.slot not in sampled]
    roomy = _with_room(sample, demand, decodes) or _with_room(workers, demand, decodes)
    return roomy if len(roomy) <= len(sample) else rng.sample(roomy, len(sample))


def _with_room(workers: Sequence[WorkerView], demand: Demand, decodes: bool) -> list[WorkerView]:
    workers = [worker for worker in workers if worker.streams + demand.choices <= worker.max_streams]
    room = {cache: demand.room(cache, decodes=decodes) for cache in {worker.cache for worker in workers}}
    is_single = demand.choices == 1
    return [
        worker
        for worker in workers
        # vLLM starts only with room for one sequence of any length, whatever rounding makes of it here.
        if room[worker.cache] <= worker.kv_total_tokens - worker.kv_tokens or (is_single and not worker.kv_tokens)
    ]


def _could_hand_off(demand: Demand, fleet: Snapshot, decoders: Sequence[WorkerView]) -> bool:
    """A stream that is moving is never handed off: it brings its KV along, so it has almost nothing to prefill."""
    readers = [worker for worker in decoders if not worker.is_context and demand.may_transfer and not demand.leaves]
    return any(reader.can_transfer_from(sender) for reader in readers for sender in fleet.context)


def _options(
    scorer: Scorer,
    decoders: Sequence[WorkerView],
    holders: Sequence[WorkerView],
    demand: Demand,
    fleet: Snapshot,
    policy: Policy,
    rng: random.Random,
) -> list[Option]:
    """Has hand-offs where they could pay. Elsewhere they add a gap to the stream and a second copy to the caches."""
    if not _could_hand_off(demand, fleet, decoders):
        return list(map(scorer.whole, decoders))
    senders = _candidates(fleet.context, holders, demand, rng, decodes=False)
    readers = [worker for worker in decoders if not worker.is_context]
    if policy.always_disaggregate:
        return list(_pairs(scorer, senders, readers))
    if fleet.groups and (pairs := list(_pairs(scorer, senders, readers))):
        are_under_way = any(worker.prefill_tokens for worker in fleet.context)
        return [*(scorer.instead_of_hand_off(worker, are_under_way=are_under_way) for worker in decoders), *pairs]
    far_slower = FAR_SLOWER * min((sender.cost.prefill_token for sender in senders), default=0.0)
    readers = [each for each in readers if not each.can_mix(demand.choices) or each.cost.prefill_token > far_slower]
    return [*map(scorer.whole, decoders), *_pairs(scorer, senders, readers)]


def _pairs(scorer: Scorer, senders: Sequence[WorkerView], readers: Sequence[WorkerView]) -> Iterator[Option]:
    if not readers:
        return
    prefills = sorted(map(scorer.prefill, senders), key=lambda each: (each.misses, each.score - each.terms.decode))
    for reader in readers:
        if prefill := next((each for each in prefills if reader.can_transfer_from(each.prefiller)), None):
            yield scorer.handed_off(prefill, reader)


def _reason(best: Option, decoders: Sequence[WorkerView], demand: Demand, fleet: Snapshot, policy: Policy) -> str:
    """The `placement_reason` of the request's record. It has no effect on the choice."""
    worker = best.decoder
    if best.prefiller is not worker:
        return "always" if policy.always_disaggregate else "protects_streams"
    if not (fleet.context and fleet.generation):
        return "no_context_worker" if fleet.generation else "no_generation_worker"
    if worker.is_context:
        if all(each.is_context for each in decoders):
            return "generation_full"
        return "generation_busy" if worker.streams else "context_idle"
    if not (demand.leaves or _could_hand_off(demand, fleet, [worker])):
        return "transfers_failing"
    if best.prefix.tokens:
        return "cached_on_generation"
    if not worker.streams:
        return "generation_idle"
    return "fits_gap" if worker.can_mix(demand.choices) else "context_busy"
