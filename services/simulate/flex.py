"""Flex work in the simulation. It keeps its cache blocks while it waits, as preemption is not simulated."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.scheduling.fit import CostFit, StepWork
from baton.scheduling.flex_placement import flex_room, place_flex
from baton.scheduling.flex_plan import FlexItem, FlexPlanner, fill, flex_budget
from baton.scheduling.holdings import Holdings
from baton.scheduling.lock_step import GroupLoad
from baton.scheduling.placement import Plan
from baton.scheduling.step_plan import Prefill, Streams
from baton.scheduling.views import Demand, Snapshot, WorkerView


@dataclass(slots=True, eq=False)
class Line:
    """A flex request that shares no prefix."""

    demand: Demand
    plan: Plan
    known_tokens: int = 0


class FlexBacklog:
    """The flex requests that wait in the router."""

    def __init__(self, fleet: Snapshot, seed: int) -> None:
        self.waiting: deque[Demand] = deque()
        self._fleet = fleet
        self._rng = random.Random(seed)

    def admit(self, start: Callable[[Line], None]) -> None:
        while self.waiting and (plan := place_flex(self.waiting[0], Holdings(), self._fleet, self._rng)):
            line = Line(self.waiting.popleft(), plan)
            plan.generation.flex.add(1, flex_room(plan, line.demand), plan.prefill_tokens)
            start(line)


class FlexWork:
    """The flex requests on one worker, the oldest first."""

    def __init__(self, view: WorkerView) -> None:
        self.lines: list[Line] = []
        self.planner = FlexPlanner()
        self.tokens = 0  # prompt and output tokens so far
        self._view = view

    def longest_step(self, streams: Streams, now: float) -> float:
        view = self._view
        fullness = max(streams.count / view.max_streams, streams.context_tokens / view.kv_total_tokens)
        return self.planner.longest_step(fullness, now)

    def plan(
        self, streams: Streams, ending: Sequence[Prefill[Any]], group: GroupLoad | None, fit: CostFit, now: float
    ) -> dict[Line, int]:
        view = self._view
        longest = group.longest_flex_step if group else self.longest_step(streams, now)
        cost, streams = group.flex_inputs(fit.at_present, streams) if group else (fit.at_present, streams)
        seconds = flex_budget(longest, streams, ending, cost, view.gaps.pace, fit.noise)
        return (
            fill(self._items(), seconds, view.kv_total_tokens, cost, is_alone=not (streams.count or ending))
            if seconds
            else {}
        )

    def advance(self, planned: Mapping[Line, int]) -> None:
        for line, tokens in planned.items():
            demand = line.demand
            self._view.flex.add(prefill_tokens=-tokens * (line.known_tokens < demand.prompt_tokens))
            line.known_tokens += tokens
            self.tokens += tokens
            if line.known_tokens == demand.prompt_tokens + demand.max_tokens - 1:
                self.lines.remove(line)
                self._view.flex.add(-1, -flex_room(line.plan, demand))

    def _items(self) -> Iterator[FlexItem[Line]]:
        return (
            FlexItem(line, line.known_tokens, max(1, line.demand.prompt_tokens - line.known_tokens))
            for line in self.lines
        )


def add_to_step(planned: Mapping[Line, int], work: StepWork) -> None:
    for line, tokens in planned.items():
        work.add(tokens, line.known_tokens, decoding=line.known_tokens >= line.demand.prompt_tokens)
