"""Which prefills an engine step carries. The engine's scheduler and the simulator both call this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.scheduling.cost import FIRST_TOKEN_FACTOR, CostModel

T = TypeVar("T")

# A prompt starts to age once it has waited this many times its unloaded time, which is twice its default target.
# Ageing from the start would let half-done long prompts hold up short ones that could still be on time.
PATIENCE = 10.0
# From then on each second counts as this much work done, so it overtakes all new prompts in the end.
AGEING = 0.5
# Streams take about half of a busy worker's time, so a second of prefill takes this long.
PACE = 2.0
# A step that may carry less prefill than this many times its fixed cost is too dear to leave part empty.
SHORT_STEP_FACTOR = 6.0


@dataclass(frozen=True, slots=True)
class Prefill(Generic[T]):
    item: T
    priority: int
    known_tokens: int
    remaining_tokens: int
    waited_seconds: float

    def work(self, cost: CostModel) -> float:
        return cost.prefill_seconds(self.remaining_tokens, self.known_tokens)

    def unloaded_seconds(self, cost: CostModel) -> float:
        return cost.step + cost.prefill_seconds(self.known_tokens + self.remaining_tokens)

    def seconds_to_target(self, cost: CostModel) -> float:
        return FIRST_TOKEN_FACTOR * self.unloaded_seconds(cost) - self.waited_seconds


def in_order(prefills: Iterable[Prefill[T]], cost: CostModel) -> list[Prefill[T]]:
    """By priority (lower first, as in vLLM), then least remaining work first, with ageing."""

    def rank(prefill: Prefill[T]) -> tuple[int, float]:
        overdue = max(0.0, prefill.waited_seconds - PATIENCE * prefill.unloaded_seconds(cost))
        return prefill.priority, prefill.work(cost) - AGEING * overdue

    ordered = sorted(prefills, key=rank)
    if len(ordered) > 1:
        _advance_most_pressed(ordered, cost)
    return ordered


def _advance_most_pressed(ordered: list[Prefill[T]], cost: CostModel) -> None:
    """The prompt nearest its target passes later arrivals that stay on time behind it.

    Otherwise the longest of many cached conversations, whose turn is always a little more work, would always be last.
    """
    leading = [prefill for prefill in ordered if prefill.priority == ordered[0].priority]
    place = min(range(len(leading)), key=lambda index: leading[index].seconds_to_target(cost))
    work_ahead = sum(prefill.work(cost) for prefill in leading[: place + 1])
    pressed = ordered.pop(place)
    for other in reversed(ordered[:place]):
        if other.waited_seconds >= pressed.waited_seconds or PACE * work_ahead > other.seconds_to_target(cost):
            break
        place -= 1
        work_ahead -= other.work(cost)
    ordered.insert(place, pressed)


def allot(ordered: Iterable[Prefill[T]], cost: CostModel, seconds: float) -> list[tuple[T, int]]:
    """Tokens for the leading prefills: whole ones while they fit, then a chunk of the next. The first always gets some.

    In a long step no chunk rides with a whole prompt, whose first token it would delay.
    """
    allotted: list[tuple[T, int]] = []
    is_short_step = seconds < SHORT_STEP_FACTOR * cost.step
    for prefill in ordered:
        work = prefill.work(cost)
        if work > seconds:
            chunk = min(cost.chunk_tokens(seconds, prefill.known_tokens), prefill.remaining_tokens)
            if not allotted or (is_short_step and cost.prefill_seconds(chunk, prefill.known_tokens) <= seconds):
                allotted.append((prefill.item, chunk))
            break
        allotted.append((prefill.item, prefill.remaining_tokens))
        seconds -= work
    return allotted
