"""Which prefills an engine step carries. The engine's scheduler and the simulator both call this.

Every request has a deadline for its next token.
The streams' deadlines decide how long a step may be, and the prompts' deadlines decide which prompt goes first.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import prefill_budget, safety_factor

T = TypeVar("T")
# One step in this many begins with the oldest prompt that is past its target, so that no load can starve it.
OVERDUE_PERIOD = 8


@dataclass(frozen=True, slots=True, eq=False)
class Prefill(Generic[T]):
    item: T
    known_tokens: int
    remaining_tokens: int
    waited_seconds: float  # since it reached the router
    target_seconds: float  # the cluster's first-token target for this prompt
    own_target_seconds: float | None = None
    caller: str = ""
    priority: int = 0

    def work(self, cost: CostModel) -> float:
        return cost.prefill_seconds(self.remaining_tokens, self.known_tokens)

    def slack(self, *, strictly: bool) -> float:
        """Seconds until the prompt is due. An own target that is earlier than the cluster's counts only `strictly`."""
        own = self.own_target_seconds or self.target_seconds
        return (own if strictly else max(own, self.target_seconds)) - self.waited_seconds


@dataclass(frozen=True, slots=True)
class Streams:
    """The streams that the step decodes."""

    count: int
    context_tokens: int
    most_seconds: float = math.inf  # the least `GapTargets.slack` among them
    slack: Mapping[str, float] = field(default_factory=dict)  # each caller's least slack under its own gap targets


class _Schedule(NamedTuple, Generic[T]):
    budget: float  # seconds of prefill in each step
    on_time: dict[Prefill[T], float]  # in order, each with its slack
    late: list[Prefill[T]]


class StepPlanner:
    def __init__(self) -> None:
        self._steps = 0

    def plan(
        self,
        prefills: Sequence[Prefill[T]],
        streams: Streams,
        cost: CostModel,
        pace: float,
        noise: float,
        most_tokens: int,
        lone_seconds: float = 0.0,
    ) -> list[tuple[T, int]]:
        """The prefill tokens of the next step, `most_tokens` in all. `lone_seconds` is from `LoneSteps`."""
        if not prefills:
            return []
        self._steps += 1
        leading, outranked = _by_priority(prefills)
        schedule = _fair_schedule(leading, streams, cost, pace, noise)
        order = [*schedule.on_time, *schedule.late, *outranked]
        if self._steps % OVERDUE_PERIOD == 0:
            overdue = [each for each in leading if each.waited_seconds > each.target_seconds]
            order = list(dict.fromkeys([*_oldest_first(overdue)[:1], *order]))

        planned: list[tuple[T, int]] = []
        # A stream that has waited shortens only this step, so that has no say in the order.
        most = prefill_budget(cost, streams.most_seconds, noise, streams.count, streams.context_tokens)
        spent, budget = 0.0, max(min(schedule.budget, most), lone_seconds)
        decoding = cost.decode_seconds(streams.count, streams.context_tokens)
        for prefill in order:
            tokens = min(prefill.remaining_tokens, cost.chunk_tokens(budget - spent, prefill.known_tokens), most_tokens)
            spent += cost.prefill_seconds(tokens, prefill.known_tokens)
            if tokens <= 0 or (planned and spent > budget):
                break
            planned.append((prefill.item, tokens))
            most_tokens -= tokens
            if tokens < prefill.remaining_tokens:
                break
            # Its first token comes at the end of this step, which the prompts behind it must not make late.
            budget = min(budget, schedule.on_time.get(prefill, math.inf) / safety_factor(noise) - decoding)
        return planned


def _by_priority(prefills: Sequence[Prefill[T]]) -> tuple[list[Prefill[T]], list[Prefill[T]]]:
    """Each caller's most urgent prompts, and the rest. So a priority can hold back only its own caller's prompts."""
    best: dict[str, int] = {}
    for each in prefills:
        best[each.caller] = min(each.priority, best.get(each.caller, each.priority))
    outranked = sorted((each for each in prefills if each.priority > best[each.caller]), key=lambda each: each.priority)
    return [each for each in prefills if each.priority == best[each.caller]], outranked


def _fair_schedule(
    prefills: Sequence[Prefill[T]], streams: Streams, cost: CostModel, pace: float, noise: float
) -> _Schedule[T]:
    """Targets that are stricter than the cluster's count unless another caller's prompt would be late under them."""
    decoding = cost.decode_seconds(streams.count, streams.context_tokens)

    def schedule(step_slack: float, *, strictly: bool) -> _Schedule[T]:
        budget = prefill_budget(cost, step_slack, noise, streams.count, streams.context_tokens)
        return _earliest_deadline_first(prefills, cost, budget, decoding, strictly=strictly)

    strict = {caller for caller, slack in streams.slack.items() if slack < pace}
    strict |= {each.caller for each in prefills if each.slack(strictly=True) < each.slack(strictly=False)}
    if strict:
        wanted = schedule(min([pace, *streams.slack.values()]), strictly=True)
        if all(strict <= {each.caller} for each in wanted.late):
            return wanted
    usual = schedule(pace, strictly=False)
    if usual.late and pace < streams.most_seconds < math.inf:  # streams that are ahead give up their lead
        return schedule(streams.most_seconds, strictly=False)
    return usual


def _earliest_deadline_first(
    prefills: Sequence[Prefill[T]], cost: CostModel, budget: float, decoding: float, *, strictly: bool
) -> _Schedule[T]:
    """Moore and Hodgson's rule, which has the most prompts on time: at each miss, the longest so far is given up."""
    stretch = 1 + decoding / budget  # from seconds of prefill to seconds on the clock

    def slack(prefill: Prefill[T]) -> float:
        is_possible = strictly and decoding + prefill.work(cost) * stretch <= prefill.slack(strictly=True)
        return prefill.slack(strictly=is_possible)

    on_time = dict(sorted(((each, slack(each)) for each in prefills), key=lambda pair: pair[1]))
    longest: list[tuple[float, int, Prefill[T]]] = []
    late, seconds = [], decoding  # a last step that is not full still has its whole fixed cost
    for position, (prefill, due) in enumerate(list(on_time.items())):
        own = prefill.work(cost) * stretch
        heapq.heappush(longest, (-own, -position, prefill))
        if (seconds := seconds + own) > due:
            saved, _, given_up = heapq.heappop(longest)
            seconds += saved
            late.append(given_up)
            del on_time[given_up]
    return _Schedule(budget, on_time, _oldest_first(late))


def _oldest_first(prefills: Sequence[Prefill[T]]) -> list[Prefill[T]]:
    return sorted(prefills, key=lambda each: -each.waited_seconds)
