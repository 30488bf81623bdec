"""How much flex work an engine step carries. The engine's scheduler and the simulator both call this.

Flex work has no deadline. It gets no part of a step that leaves another prompt unfinished. Otherwise it fills the step
up to the deadlines of the other requests, and of a prompt that might arrive as the step begins.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import prefill_budget, safety_factor
from baton.scheduling.step_plan import Prefill, Streams

T = TypeVar("T")
# For this long after a request, a worker expects another that is as urgent.
_MEMORY_SECONDS = 60.0
# Longer steps make the other streams last longer and so hold more room. Flex work stops before that room runs out.
_MOST_FULLNESS = 0.5
# They also take time from new prompts. Flex work stops when they add this share of the pace to each step.
_MOST_DECODING = 0.3


class FlexItem(NamedTuple, Generic[T]):
    item: T
    known_tokens: int
    remaining_tokens: int  # 1 for a stream
    can_chunk: bool = True


class FlexPlanner:
    def __init__(self, steps_under_way: int = 1) -> None:
        """A new prompt waits for `steps_under_way` steps. A GPU's engine plans one while another runs."""
        self._steps_to_first_token = steps_under_way + 1
        self._target, self._target_until = math.inf, 0.0

    def note_arrival(self, target_seconds: float, now: float) -> None:
        """Notes a request of the default tier, whose first token here was due `target_seconds` after it came."""
        if target_seconds <= self._target or now > self._target_until:
            self._target, self._target_until = target_seconds, now + _MEMORY_SECONDS

    def longest_step(self, fullness: float, now: float) -> float:
        """How long flex work may make a step, when other streams hold the share `fullness` of the worker's room."""
        if fullness > _MOST_FULLNESS:
            return 0.0
        return self._target / self._steps_to_first_token if now <= self._target_until else math.inf


def stretched_pace(pace: float, streams: Streams, noise: float) -> float:
    """The deadline of every step while flex work waits, when each step's fixed cost is time that it loses.

    The pace is a mean, so one standard error is margin enough for it. The gap target keeps the whole margin.
    """
    return min(pace * safety_factor(noise) / (1 + noise), max(streams.most_seconds, pace))


def flex_budget(
    longest_step: float, streams: Streams, ending: Sequence[Prefill[Any]], cost: CostModel, pace: float, noise: float
) -> float:
    """The seconds of flex work in a step with these streams, and with the last chunks of the `ending` prompts."""
    decoding = cost.decode_seconds(streams.count, streams.context_tokens)
    if decoding - cost.step > _MOST_DECODING * pace:
        return 0.0
    due = min([longest_step, *(each.slack(strictly=True) for each in ending)])
    if streams.count:
        due = min(due, stretched_pace(pace, streams, noise), streams.most_seconds, *streams.slack.values())
    spare = due / safety_factor(noise) - decoding
    spare = min(spare, prefill_budget(cost, pace, noise, 0, 0)) - sum(each.work(cost) for each in ending)
    return max(spare, cost.step if longest_step and not (streams.count or ending) else 0.0)


def fill(work: Iterable[FlexItem[T]], seconds: float, tokens: int, cost: CostModel, *, is_alone: bool) -> dict[T, int]:
    """Takes `work` in its order, and reads no further than it must. A step that `is_alone` always takes something."""
    planned: dict[T, int] = {}
    for item, known, remaining, can_chunk in work:
        if remaining == 1:
            chunk, spent = 1, cost.decode_seconds(1, known) - cost.step
        else:
            chunk = min(remaining, cost.chunk_tokens(seconds, known), tokens) if can_chunk else remaining
            spent = cost.prefill_seconds(chunk, known)
        if (spent > seconds or not 0 < chunk <= tokens) and (planned or not is_alone):
            break
        planned[item] = chunk
        seconds, tokens = seconds - spent, tokens - chunk
        if chunk < remaining:
            break
    return planned
