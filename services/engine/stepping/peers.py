"""What a data-parallel rank tells the ranks that step with it, and what it makes of their reports."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from baton.scheduling.cost import CostModel
from baton.scheduling.fit import StepWork
from baton.scheduling.lock_step import GroupLoad, RankLoad, together
from baton.scheduling.step_plan import Streams

_LOAD_FIELDS = len(RankLoad._fields)
_STEPS_UNDER_WAY = 16  # more than any pipeline has


class Peers:
    """Before each step the engine's loop calls `report`, exchanges the result, and calls `hear`.

    A report has the rank's load, for planning the next step, and its work in the last one, for the cost fit.
    A worker that steps alone is a group of one, and exchanges nothing.
    """

    def __init__(self, scheduler: Any) -> None:
        self.load: GroupLoad | None = None  # None in calibration, and for a worker that steps alone
        self._scheduler = scheduler
        self._size: int = scheduler.parallel_config.data_parallel_size
        self._own = RankLoad(0, 0, 0)
        self._unreported: StepWork | None = None
        self._reported: deque[tuple[StepWork, StepWork]] = deque(maxlen=_STEPS_UNDER_WAY)  # its own, and the group's
        self._ended: tuple[StepWork, float] | None = None  # a step that ended before the other ranks had reported it

    def report(self) -> tuple[float, ...]:
        self._own = self._scheduler.policy.load(time.monotonic())
        return *self._own, *astuple(self._unreported or StepWork())

    def hear(self, others: Sequence[Sequence[Any]]) -> None:
        cost = self._scheduler.fit.model
        self.load = GroupLoad.of([self._own, *(RankLoad(*each[:_LOAD_FIELDS]) for each in others)], cost)
        works = [StepWork(*each[_LOAD_FIELDS:]) for each in others]
        if own := self._unreported:
            self._reported.append((own, together([own, *works], cost)))
        ended, self._unreported, self._ended = self._ended, None, None
        if ended:
            self.learn(*ended)

    def begin(self, work: StepWork | None) -> None:
        self._unreported = work

    def plan_inputs(self, streams: Streams) -> tuple[CostModel, Streams]:
        cost = self._scheduler.fit.at_present
        return self.load.plan_inputs(cost, streams) if self.load else (cost, streams)

    def learn(self, own: StepWork, seconds: float) -> None:
        """A step's time is that of the whole group's work. In calibration, every rank does the same."""
        fit = self._scheduler.fit
        if not self.load:
            fit.add_step(together([own] * self._size, fit.model), seconds)
        elif work := next((work for each, work in self._reported if each is own), None):
            fit.add_step(work, seconds)
        else:
            self._ended = own, seconds
