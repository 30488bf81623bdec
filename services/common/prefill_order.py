"""Which prefills an engine step carries. The engine's scheduler and the simulator both call this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.common.cost import CostModel

T = TypeVar("T")

# Each second of waiting counts as this much work done, so a long prompt overtakes all new ones in the end.
AGEING = 0.1


@dataclass(frozen=True, slots=True)
class Prefill(Generic[T]):
    item: T
    priority: int
    known_tokens: int
    remaining_tokens: int
    waited_seconds: float


def in_order(prefills: Iterable[Prefill[T]], cost: CostModel) -> list[Prefill[T]]:
    """By priority, then least remaining work first, with ageing."""

    def rank(prefill: Prefill[T]) -> tuple[int, float]:
        work = cost.prefill_seconds(prefill.remaining_tokens, prefill.known_tokens)
        return prefill.priority, work - AGEING * prefill.waited_seconds

    return sorted(prefills, key=rank)


def allot(ordered: Iterable[Prefill[T]], cost: CostModel, seconds: float) -> list[tuple[T, int]]:
    """Tokens for the leading prefills: whole ones while they fit, else a chunk of the first.

    A chunk never rides with a whole prompt, whose first token it would delay.
    """
    allotted: list[tuple[T, int]] = []
    for prefill in ordered:
        work = cost.prefill_seconds(prefill.remaining_tokens, prefill.known_tokens)
        if work > seconds:
            if not allotted:
                chunk = cost.chunk_tokens(seconds, prefill.known_tokens)
                allotted.append((prefill.item, min(chunk, prefill.remaining_tokens)))
            break
        allotted.append((prefill.item, prefill.remaining_tokens))
        seconds -= work
    return allotted
