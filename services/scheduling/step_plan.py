"""Which prefills an engine step carries. The engine's scheduler and the simulator both call this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from baton.scheduling.cost import CostModel

T = TypeVar("T")

# A prompt starts to age once it has waited this many times its first-token target.
# Ageing from the start would let half-done long prompts hold up short ones that could still be on time.
PATIENCE = 2.0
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
    target_seconds: float | None = None  # for the first token, if the router was given one
    caller: str = ""

    def work(self, cost: CostModel) -> float:
        return cost.prefill_seconds(self.remaining_tokens, self.known_tokens)

    def target(self, cost: CostModel) -> float:
        return self.target_seconds or cost.default_first_token_target(self.known_tokens + self.remaining_tokens)

    def seconds_to_target(self, cost: CostModel) -> float:
        return self.target(cost) - self.waited_seconds


@dataclass(frozen=True, slots=True)
class Streams:
    """Those that the step decodes."""

    count: int
    context_tokens: int
    has_newcomer: bool = False  # one whose KV has just arrived


class StepPlanner:
    def __init__(self) -> None:
        self._put_off_prefill = False

    def plan(
        self, prefills: Sequence[Prefill[T]], streams: Streams, cost: CostModel, gap_target: float, most_tokens: int
    ) -> list[tuple[T, int]]:
        """The prefill tokens of the next step, `most_tokens` in all."""
        # A handed-off stream has waited for a step and a transfer already, so its own step carries no prefill.
        self._put_off_prefill = streams.has_newcomer and not self._put_off_prefill
        if self._put_off_prefill or not prefills:
            return []
        seconds, planned = cost.prefill_budget(gap_target, streams.count, streams.context_tokens), []
        for item, tokens in allot(in_order(prefills, cost), cost, seconds):
            if most_tokens > 0:
                planned.append((item, min(tokens, most_tokens)))
                most_tokens -= tokens
        return planned


def in_order(prefills: Iterable[Prefill[T]], cost: CostModel) -> list[Prefill[T]]:
    """Least remaining work first, with ageing. A priority orders the prompts of one caller only."""
    prefills, best = list(prefills), dict[str, int]()
    for prefill in prefills:
        best[prefill.caller] = min(prefill.priority, best.get(prefill.caller, prefill.priority))
    prefills = [replace(each, priority=each.priority > best[each.caller]) for each in prefills]

    def rank(prefill: Prefill[T]) -> tuple[int, float]:
        overdue = max(0.0, prefill.waited_seconds - PATIENCE * prefill.target(cost))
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
