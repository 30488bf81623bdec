"""A request and the fleet, as placement sees them."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets, prefill_budget

# `max_tokens` is often the whole window. Room is kept for this much more than a stream has generated.
RESERVED_OUTPUT_TOKENS = 512


@dataclass(slots=True)
class Load:
    """What some requests take of a worker."""

    streams: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0

    def add(self, streams: int = 0, kv_tokens: int = 0, prefill_tokens: int = 0) -> None:
        self.streams += streams
        self.kv_tokens += kv_tokens
        self.prefill_tokens += prefill_tokens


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
    can_pin: bool = True  # whether it can pin a cached prefix, and fetch another worker's
    noise: float = 0.0  # as in `CostFit`
    pace: float | None = None  # None if it is the gap target
    lock_step_id: str = ""  # equal for the data-parallel ranks that run every step together; otherwise empty
    flex: Load = field(default_factory=Load)  # no part of the load above, since it gives way

    @property
    def block_size(self) -> int:
        return self.cache.block_size

    @property
    def gaps(self) -> GapTargets:
        return GapTargets(self.pace or self.gap_target, self.gap_target)

    def can_read(self, holder: "WorkerView") -> bool:
        return self.kv_format is not None and self.kv_format == holder.kv_format

    def may_ever_read(self, holder: "WorkerView") -> bool:
        is_wanted = (self.can_pin and holder.can_pin) or (holder.is_context and not self.is_context)
        return is_wanted and self.can_read(holder)

    def can_transfer_from(self, holder: "WorkerView") -> bool:
        return self.can_transfer and holder.can_transfer and self.can_read(holder)

    def can_fetch_from(self, holder: "WorkerView") -> bool:
        return self.can_pin and holder.can_pin and self.can_transfer_from(holder)

    def step_seconds(self, more_streams: int = 0) -> float:
        return self.cost.decode_seconds(self.streams + more_streams, self.kv_tokens)

    def prefill_budget(self) -> float:
        return prefill_budget(self.cost, self.gaps.pace, self.noise, self.streams, self.kv_tokens)

    def can_mix(self, more_streams: int) -> bool:
        """Whether the smallest chunk of prefill keeps the pace beside its streams."""
        return self.step_seconds(more_streams) + self.cost.step <= self.gaps.pace


class Snapshot:
    """The workers that take new work. Build a new one when they change; their load may change in place."""

    def __init__(self, workers: Iterable[WorkerView], leaving: Iterable[WorkerView] = ()) -> None:
        """`leaving` workers take no work, but their cache can still be fetched."""
        self.by_slot = {worker.slot: worker for worker in workers}
        self.holders = {worker.slot: worker for worker in leaving} | self.by_slot
        self.workers = list(self.by_slot.values())
        self.context = [worker for worker in self.by_slot.values() if worker.is_context]
        self.groups: dict[str, list[WorkerView]] = {}  # by `lock_step_id`. A leaving rank still takes part in each step
        for worker in self.holders.values():
            if worker.lock_step_id:
                self.groups.setdefault(worker.lock_step_id, []).append(worker)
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
    may_fetch: bool = True
    leaves: WorkerView | None = None  # the worker that it runs on now, which has all of its KV
    own_first_token_target: float | None = None
    waited_seconds: float = 0.0
    is_flex: bool = False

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
