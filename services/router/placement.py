"""Where a request goes: pure functions over a snapshot of the fleet, which the simulator runs unchanged."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.common.cost import FIRST_TOKEN_FACTOR, GAP_HEADROOM, CostModel
from baton.router.prefix_index import Match

# `max_tokens` is often the whole window. Room is set aside for this much of it; past that the engine preempts.
RESERVED_OUTPUT_TOKENS = 512
# A large fleet is sampled: the best holders of the prefix, and this many others of each role.
SAMPLE = 16
# Work that is done again costs every later request too, so it weighs more than the same time spent waiting.
RECOMPUTE_WEIGHT = 3.0
# A generation worker is saturated once decoding alone takes this share of its gap target.
SATURATED_SHARE = 0.3


@dataclass(slots=True)
class WorkerView:
    """A worker as placement sees it. Its owner keeps the load up to date."""

    slot: int
    is_context: bool
    cost: CostModel
    gap_target: float
    block_size: int
    kv_total_tokens: int
    max_streams: int
    can_transfer: bool = True
    streams: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0

    def step_seconds(self, more_streams: int = 0) -> float:
        return self.cost.decode_seconds(self.streams + more_streams, self.kv_tokens)

    def prefill_budget(self) -> float:
        return self.cost.prefill_budget(self.gap_target, self.streams, self.kv_tokens)


class Snapshot:
    """The workers that take new work. Build a new one when they change; their load may change in place."""

    def __init__(self, workers: Iterable[WorkerView]) -> None:
        self.by_slot = {worker.slot: worker for worker in workers}
        self.context = [worker for worker in self.by_slot.values() if worker.is_context]
        self.generation = [worker for worker in self.by_slot.values() if not worker.is_context]


@dataclass(frozen=True, slots=True)
class Policy:
    always_disaggregate: bool = False
    first_token_target: float | None = None  # seconds; by default a multiple of each prompt's unloaded time


@dataclass(frozen=True, slots=True)
class Demand:
    prompt_tokens: int
    max_tokens: int
    choices: int = 1
    earlier_tokens: int = 0  # output so far of the leading choice
    may_transfer: bool = True

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.earlier_tokens

    def room(self, block_size: int, *, decodes: bool = True) -> int:
        """Cache tokens for the family: the prompt's whole blocks once, and each choice's own blocks."""
        shared, tail = divmod(self.prompt_tokens, block_size)
        output = min(self.max_tokens, self.earlier_tokens + (RESERVED_OUTPUT_TOKENS if decodes else 1))
        return (shared + self.choices * -(-(tail + output) // block_size)) * block_size

    def could_fit(self, worker: WorkerView) -> bool:
        return self.choices <= worker.max_streams and self.room(worker.block_size) <= worker.kv_total_tokens


@dataclass(frozen=True, slots=True)
class Plan:
    """`context` prefills and hands off to `generation`. Without `context`, `generation` does both."""

    context: WorkerView | None
    generation: WorkerView
    prefill_tokens: int  # not cached on the worker that prefills
    reason: str


@dataclass(frozen=True, slots=True)
class _Option:
    """One worker's prospects of prefilling one request."""

    worker: WorkerView
    uncached: int
    work: float  # seconds of its own prefill
    first_token: float  # seconds, queue and streams included

    @property
    def score(self) -> float:
        return self.first_token + (RECOMPUTE_WEIGHT - 1) * self.work


def place(demand: Demand, match: Match, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
    """The best plan, or None when no worker has room to decode the request now. Changes no state."""
    contexts, generations = (
        [_option(worker, demand, match) for worker in _candidates(role, demand, match, fleet, rng)]
        for role in (fleet.context, fleet.generation)
    )
    decoder = min(
        (option for option in generations if _has_room(option.worker, demand)),
        key=lambda option: _decode_score(option, demand),
        default=None,
    )
    stand_in = min(
        (option for option in contexts if _has_room(option.worker, demand)),
        key=lambda option: _decode_score(option, demand),
        default=None,
    )
    if decoder is None:
        if stand_in and not fleet.generation:
            return _whole(stand_in, "no_generation_worker")
        if stand_in and not policy.always_disaggregate and _can_spare(stand_in.worker):
            return _whole(stand_in, "generation_full")
        return None

    senders = [option for option in contexts if option.worker.can_transfer]
    if not (senders and decoder.worker.can_transfer and demand.may_transfer):
        return _whole(decoder, "transfers_failing" if contexts else "no_context_worker")
    prefiller = min(
        (option for option in senders if _has_room(option.worker, demand, decodes=False)),
        key=lambda option: option.score,
        default=None,
    )
    if policy.always_disaggregate:
        return prefiller and Plan(prefiller.worker, decoder.worker, prefiller.uncached, "always")
    if prefiller is None:
        return _whole(decoder, "context_full")
    if stand_in and _is_relief(stand_in.worker, decoder.worker):
        return _whole(stand_in, "generation_saturated")
    if reason := _reason_to_stay(decoder, prefiller, policy):
        return _whole(decoder, reason)
    return Plan(prefiller.worker, decoder.worker, prefiller.uncached, "protects_streams")


def _reason_to_stay(decoder: _Option, prefiller: _Option, policy: Policy) -> str | None:
    """Why the generation worker should prefill the request itself, if it should."""
    worker = decoder.worker
    if not worker.streams and decoder.work <= prefiller.first_token + worker.prefill_budget():
        return "generation_idle"
    if decoder.work + worker.cost.prefill_seconds(worker.prefill_tokens) <= worker.prefill_budget():
        return "fits_gap"
    if decoder.uncached < prefiller.uncached and decoder.score < prefiller.score:
        return "cached_on_generation"
    target = policy.first_token_target or FIRST_TOKEN_FACTOR * (prefiller.worker.cost.step + prefiller.work)
    # Half the target, since shorter prompts that arrive later will go ahead of this one.
    if prefiller.first_token > target / 2 and decoder.first_token < prefiller.first_token:
        return "context_busy"
    return None


def _is_relief(context: WorkerView, generation: WorkerView) -> bool:
    saturated = generation.step_seconds() > SATURATED_SHARE * generation.gap_target
    return saturated and context.streams < generation.streams and _can_spare(context)


def _can_spare(context: WorkerView) -> bool:
    """Whether a context worker is idle, but for short prompts: streams would slow a long prefill."""
    queued = context.cost.prefill_seconds(context.prefill_tokens)
    return queued <= context.gap_target * (context.streams + 1) and context.step_seconds(1) < (
        GAP_HEADROOM * context.gap_target
    )


def _whole(option: _Option, reason: str) -> Plan:
    return Plan(None, option.worker, option.uncached, reason)


def _has_room(worker: WorkerView, demand: Demand, *, decodes: bool = True) -> bool:
    if worker.kv_tokens + demand.room(worker.block_size, decodes=decodes) > worker.kv_total_tokens:
        return False
    return worker.streams + demand.choices <= worker.max_streams


def _candidates(
    role: Sequence[WorkerView], demand: Demand, match: Match, fleet: Snapshot, rng: random.Random
) -> list[WorkerView]:
    """In random order, so that routers with the same snapshot do not all break a tie the same way."""
    sample = rng.sample(role, min(SAMPLE, len(role)))
    if len(role) <= SAMPLE:
        return sample
    if not any(_has_room(worker, demand) for worker in sample):
        sample += [worker for worker in role if _has_room(worker, demand)][:SAMPLE]
    holders = (fleet.by_slot.get(slot) for slot in match.best_slots(SAMPLE))
    return sample + [worker for worker in holders if worker and worker.is_context == role[0].is_context]


def _option(worker: WorkerView, demand: Demand, match: Match) -> _Option:
    cached = min(match.blocks(worker.slot) * worker.block_size, demand.known_tokens - 1)
    uncached = demand.known_tokens - cached
    cost = worker.cost
    work = cost.prefill_seconds(uncached, cached)
    # A queue holds many prompts of unknown length; this one's stands in for them.
    queued = worker.prefill_tokens * cost.prefill_seconds(demand.known_tokens) / demand.known_tokens
    step = worker.step_seconds()
    budget = max(worker.prefill_budget(), 0.05 * worker.gap_target)
    return _Option(worker, uncached, work, step + (queued + work) * (1 + step / budget))


def _decode_score(option: _Option, demand: Demand) -> float:
    """Seconds that the request would spend on this worker's decoding and on what the worker has not cached."""
    worker = option.worker
    decoding = min(demand.max_tokens, RESERVED_OUTPUT_TOKENS) * worker.step_seconds(demand.choices)
    return decoding + option.score
