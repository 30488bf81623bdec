"""Which prefills an engine step carries. The engine's scheduler and the simulator both call this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.common.cost import CostModel

T = TypeVar("T")

# A prompt starts to age once it has waited this many times its unloaded time, which is twice its default target.
# Ageing from the start would let half-done long prompts hold up short ones that could still be on time.
PATIENCE = 10.0
# From then on each second counts as this much work done, so it overtakes all new prompts in the end.
AGEING = 0.5
# A step that may carry less prefill than this many times its fixed cost is too dear to leave part empty.
SHORT_STEP_FACTOR = 6.0


@dataclass(frozen=True, slots=True)
class Prefill(Generic[T]):
    item: T
    priority: int
    known_tokens: int
    remaining_tokens: int
    waited_seconds: float


def in_order(prefills: Iterable[Prefill[T]], cost: CostModel) -> list[Prefill[T]]:
    """By priority (lower first, as in vLLM), then least remaining work first, with ageing."""

    def rank(prefill: Prefill[T]) -> tuple[int, float]:
        work = cost.prefill_seconds(prefill.remaining_tokens, prefill.known_tokens)
        unloaded = cost.step + cost.prefill_seconds(prefill.known_tokens + prefill.remaining_tokens)
        return prefill.priority, work - AGEING * max(0.0, prefill.waited_seconds - PATIENCE * unloaded)

    return sorted(prefills, key=rank)


def allot(ordered: Iterable[Prefill[T]], cost: CostModel, seconds: float) -> list[tuple[T, int]]:
    """Tokens for the leading prefills: whole ones while they fit, then a chunk of the next. The first always gets some.

    In a long step no chunk rides with a whole prompt, whose first token it would delay.
    """
    allotted: list[tuple[T, int]] = []
    is_short_step = seconds < SHORT_STEP_FACTOR * cost.step
    for prefill in ordered:
        work = cost.prefill_seconds(prefill.remaining_tokens, prefill.known_tokens)
        if work > seconds:
            chunk = min(cost.chunk_tokens(seconds, prefill.known_tokens), prefill.remaining_tokens)
            if not allotted or (is_short_step and cost.prefill_seconds(chunk, prefill.known_tokens) <= seconds):
                allotted.append((prefill.item, chunk))
            break
        allotted.append((prefill.item, prefill.remaining_tokens))
        seconds -= work
    return allotted
