"""Where a request goes: pure functions over a snapshot of the fleet, which the simulator runs unchanged."""

import functools
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import FIRST_TOKEN_FACTOR, GAP_CEILING, MIN_CHUNK_TOKENS, CostModel
from baton.scheduling.prefix_index import Match

# `max_tokens` is often the whole window. Room is kept for this much more than a stream has generated.
RESERVED_OUTPUT_TOKENS = 512
# A large fleet is sampled: the best holders of the prefix, and this many others of each role.
SAMPLE = 8
# Work that is done again costs every later request too, so it weighs more than the same time spent waiting.
RECOMPUTE_WEIGHT = 5.0
# Among workers of one role it weighs more still: a second copy of a prefix evicts the only copy of another.
DUPLICATE_WEIGHT = 10.0
# A context worker is busy for a prompt that would spend this share of its first-token target there.
BUSY_SHARE = 0.4
# A generation worker is busy once its streams make a step this many times as long as one stream does.
BUSY_SLOWDOWN = 1.2
# Beside its transfer, a handed-off stream waits for the step under way and for its own.
HAND_OFF_STEPS = 2


@dataclass(slots=True)
class WorkerView:
    """A worker as placement sees it. Its owner keeps the load up to date."""

    slot: int
    is_context: bool
    cost: CostModel
    gap_target: float
    cache: CacheShape
    kv_total_tokens: int
    max_streams: int
    can_transfer: bool = True
    kv_format: bytes | None = b""  # equal for workers that may read each other's KV; None if it moves none
    streams: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0

    @property
    def block_size(self) -> int:
        return self.cache.block_size

    def can_read(self, holder: "WorkerView") -> bool:
        return self.kv_format is not None and self.kv_format == holder.kv_format

    def step_seconds(self, more_streams: int = 0) -> float:
        return self.cost.decode_seconds(self.streams + more_streams, self.kv_tokens)

    def prefill_budget(self) -> float:
        return self.cost.prefill_budget(self.gap_target, self.streams, self.kv_tokens)

    def queued_seconds(self) -> float:
        return self.cost.prefill_token * self.prefill_tokens


class Snapshot:
    """The workers that take new work. Build a new one when they change; their load may change in place."""

    def __init__(self, workers: Iterable[WorkerView]) -> None:
        self.by_slot = {worker.slot: worker for worker in workers}
        self.context = [worker for worker in self.by_slot.values() if worker.is_context]
        self.generation = [worker for worker in self.by_slot.values() if not worker.is_context]

    @functools.cached_property
    def usual_cache(self) -> CacheShape:
        """Prompts are hashed for this one. A worker with another block size gets requests by its load alone."""
        return Counter(worker.cache for worker in self.by_slot.values()).most_common(1)[0][0]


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

    def room(self, cache: CacheShape, *, decodes: bool = True) -> int:
        output = min(self.max_tokens, self.earlier_tokens + (RESERVED_OUTPUT_TOKENS if decodes else 1))
        return cache.room(self.prompt_tokens, output, self.choices)

    def growth(self, cache: CacheShape) -> int:
        """The room that it needs beyond `room` if it runs to its end."""
        return cache.room(self.prompt_tokens, self.max_tokens, self.choices) - self.room(cache)

    def could_fit(self, worker: WorkerView, *, decodes: bool = True) -> bool:
        return self.choices <= worker.max_streams and self.room(worker.cache, decodes=decodes) <= worker.kv_total_tokens


@dataclass(frozen=True, slots=True)
class Plan:
    """`context` prefills and hands off to `generation`. Without `context`, `generation` does both."""

    context: WorkerView | None
    generation: WorkerView
    prefill_tokens: int  # not cached on the worker that prefills
    reason: str


@dataclass(slots=True)
class _Option:
    """One worker's prospects of serving one request."""

    worker: WorkerView
    uncached: int
    work: float  # seconds of its own prefill
    first_token: float  # seconds, queue and streams included
    decoding: float  # seconds of its steps, if it is decoded here

    def score(self, work_weight: float) -> float:
        return self.first_token + (work_weight - 1) * self.work


def first_group(demand: Demand, fleet: Snapshot, policy: Policy) -> Demand:
    """As many of the choices as these workers could run at once, were they idle. The rest follow later."""
    decoders = fleet.generation or fleet.context
    prefillers = fleet.context if policy.always_disaggregate and fleet.context else decoders
    while demand.choices > 1 and not (
        any(demand.could_fit(worker) for worker in decoders)
        and any(demand.could_fit(worker, decodes=False) for worker in prefillers)
    ):
        demand = replace(demand, choices=(demand.choices + 1) // 2)
    return demand


def place(demand: Demand, match: Match, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
    """The best plan, or None when no worker has room to decode the request now. Changes no state."""
    holders = match.best_slots(SAMPLE, start=rng.randrange(len(fleet.by_slot) or 1))
    holding = [fleet.by_slot[slot] for slot in holders if slot in fleet.by_slot]
    decoder = _best_whole(_options(fleet.generation, holding, demand, match, rng))
    if decoder is None:
        stand_in = _best_whole(_options(fleet.context, holding, demand, match, rng))
        if stand_in and not fleet.generation:
            return _whole(stand_in, "no_generation_worker")
        if stand_in and not policy.always_disaggregate and _can_spare(stand_in.worker):
            return _whole(stand_in, "generation_full")
        return None

    if not fleet.context:
        return _whole(decoder, "no_context_worker")
    senders = _senders(fleet.context, decoder.worker) if demand.may_transfer else []
    if not senders:
        return _whole(decoder, "transfers_failing")
    prefillers = _options(senders, _senders(holding, decoder.worker), demand, match, rng, decodes=False)
    prefiller = min(prefillers, key=lambda option: option.score(DUPLICATE_WEIGHT), default=None)
    if policy.always_disaggregate:
        return _handed_off(prefiller, decoder, "always") if prefiller else None
    if prefiller is None:
        return _whole(decoder, "context_full")
    if reason := _reason_to_stay(decoder, prefiller, policy):
        return _whole(decoder, reason)
    if reason := _reason_to_keep(prefiller, prefillers, decoder.worker, demand):
        return _whole(prefiller, reason)
    if whole := _instead_of_slow_transfer(decoder, prefiller, demand, policy):
        return _whole(whole, "slow_transfer")
    return _handed_off(prefiller, decoder, "protects_streams")


def _senders(workers: Iterable[WorkerView], reader: WorkerView) -> list[WorkerView]:
    if not reader.can_transfer or (kv_format := reader.kv_format) is None:
        return []
    return [worker for worker in workers if worker.can_transfer and worker.kv_format == kv_format]


def _reason_to_stay(decoder: _Option, prefiller: _Option, policy: Policy) -> str | None:
    """Why the generation worker should prefill the request itself, if it should."""
    worker = decoder.worker
    # Work on an idle context worker delays nobody. Otherwise a busy holder of a common prefix would get every request.
    is_spare = _is_busy(worker) and not (prefiller.worker.streams or prefiller.worker.prefill_tokens)
    weight = 1.0 if is_spare else RECOMPUTE_WEIGHT
    is_cheaper = decoder.score(weight) < prefiller.score(weight)
    if not worker.streams and (is_cheaper or decoder.uncached <= prefiller.uncached):
        return "generation_idle"
    if worker.streams and decoder.work + worker.queued_seconds() <= worker.prefill_budget():
        return "fits_gap"
    if is_cheaper and decoder.uncached < prefiller.uncached:
        return "cached_on_generation"
    # Well inside the target, since shorter prompts that arrive later will go ahead of this one.
    if is_cheaper and prefiller.first_token > BUSY_SHARE * _first_token_target(prefiller, policy):
        return "context_busy"
    return None


def _reason_to_keep(prefiller: _Option, peers: Iterable[_Option], generation: WorkerView, demand: Demand) -> str | None:
    """Why the context worker should decode the request too, if it should."""
    context = prefiller.worker
    if not _with_room([context], demand):
        return None
    if demand.max_tokens - demand.earlier_tokens <= 1 + HAND_OFF_STEPS:
        return "short_output"  # it would end here in no more steps than a hand-off takes
    if context.streams >= generation.streams:
        return None
    if _is_busy(generation) and _can_spare(context, prefiller.work - generation.queued_seconds()):
        return "generation_busy"
    # A hand-off would leave the prefix in two caches, which is not worth it while context workers stand idle.
    others = (peer.worker for peer in peers if peer.worker is not context)
    if not context.prefill_tokens and any(not (other.streams or other.prefill_tokens) for other in others):
        return "context_idle"
    return None


def _instead_of_slow_transfer(decoder: _Option, prefiller: _Option, demand: Demand, policy: Policy) -> _Option | None:
    """If the hand-off would make the first gap miss its target, a worker that can meet both targets alone."""
    worker = decoder.worker
    if decoder.uncached * worker.cost.transfer_token + HAND_OFF_STEPS * worker.step_seconds() <= worker.gap_target:
        return None
    target = _first_token_target(prefiller, policy)
    keepers = [prefiller] if _with_room([prefiller.worker], demand) else []
    in_time = [option for option in (decoder, *keepers) if option.first_token <= target]
    return _best_whole(option for option in in_time if _can_mix(option.worker))


def _is_busy(generation: WorkerView) -> bool:
    return generation.step_seconds() > BUSY_SLOWDOWN * generation.cost.decode_seconds(1, 0)


def _can_mix(worker: WorkerView) -> bool:
    """Whether the smallest chunk of prefill keeps the gap target beside one more stream."""
    return worker.step_seconds(1) + worker.cost.prefill_seconds(MIN_CHUNK_TOKENS) <= worker.gap_target


def _first_token_target(option: _Option, policy: Policy) -> float:
    return policy.first_token_target or FIRST_TOKEN_FACTOR * (option.worker.cost.step + option.work)


def _can_spare(context: WorkerView, more_seconds: float = 0.0) -> bool:
    """Whether a context worker has little to prefill. Its first stream slows prefill most, and later ones less."""
    is_light = context.queued_seconds() + more_seconds <= context.gap_target * (context.streams + 1)
    return is_light and context.step_seconds(1) < GAP_CEILING * context.gap_target


def _whole(option: _Option, reason: str) -> Plan:
    return Plan(None, option.worker, option.uncached, reason)


def _handed_off(prefiller: _Option, decoder: _Option, reason: str) -> Plan:
    return Plan(prefiller.worker, decoder.worker, prefiller.uncached, reason)


def _best_whole(options: Iterable[_Option]) -> _Option | None:
    return min(options, key=lambda option: option.score(DUPLICATE_WEIGHT) + option.decoding, default=None)


def _with_room(workers: Sequence[WorkerView], demand: Demand, *, decodes: bool = True) -> list[WorkerView]:
    room = {cache: demand.room(cache, decodes=decodes) for cache in {worker.cache for worker in workers}}
    is_single = demand.choices == 1
    return [
        worker
        for worker in workers
        # vLLM starts only with room for one sequence of any length, whatever rounding makes of it here.
        if (room[worker.cache] <= worker.kv_total_tokens - worker.kv_tokens or (is_single and not worker.kv_tokens))
        and worker.streams + demand.choices <= worker.max_streams
    ]


def _options(
    role: Sequence[WorkerView],
    holding: Sequence[WorkerView],
    demand: Demand,
    match: Match,
    rng: random.Random,
    *,
    decodes: bool = True,
) -> list[_Option]:
    """Workers with room, in random order, so that routers with one snapshot do not all make the same choice."""
    sample = rng.sample(role, min(SAMPLE, len(role)))
    if len(role) > SAMPLE:
        sample += [worker for worker in holding if worker.is_context == role[0].is_context]
    roomy = _with_room(sample, demand, decodes=decodes)
    if not roomy and len(role) > SAMPLE:
        roomy = _with_room(role, demand, decodes=decodes)
        roomy = rng.sample(roomy, min(SAMPLE, len(roomy)))
    return [_option(worker, demand, match) for worker in roomy]


def _option(worker: WorkerView, demand: Demand, match: Match) -> _Option:
    cost, known = worker.cost, demand.known_tokens
    # The last token is always computed, and its block with it.
    cached = min(match.blocks(worker.slot), (known - 1) // worker.block_size) * worker.block_size
    work = cost.prefill_seconds(known - cached, cached)
    # A queue holds many prompts of unknown length; this one's stands in for them.
    queued = worker.prefill_tokens * cost.prefill_seconds(known) / known
    step = worker.step_seconds() if worker.streams else cost.step
    budget = max(worker.prefill_budget(), MIN_CHUNK_TOKENS * cost.prefill_token, 1e-9)
    first_token = step + (queued + work) * (1 + step / budget)
    decoding = min(demand.max_tokens, RESERVED_OUTPUT_TOKENS) * worker.step_seconds(demand.choices)
    return _Option(worker, known - cached, work, first_token, decoding)
