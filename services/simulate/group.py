"""Runs the steps of simulated workers: of one alone, or of data-parallel ranks in lock step."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.scheduling.fit import StepWork
from baton.scheduling.lock_step import GroupLoad, RankLoad, together
from baton.simulate.clock import Clock
from baton.simulate.step_times import StepTimes


class Rank(Protocol):
    pause: float  # for the copies that its next step waits for

    def take_streams(self) -> RankLoad: ...
    def plan(self, group: GroupLoad | None) -> float: ...
    def work(self, steps: int) -> StepWork: ...
    def end(self, run: "Run") -> None: ...


@dataclass(slots=True, eq=False)
class Run:
    """Equal steps, simulated as one event. Only steps that do nothing but decode are repeated."""

    began_at: float
    pause: float  # for transfers, before the first step
    step_seconds: float
    steps: int


class Group:
    def __init__(self, times: StepTimes, clock: Clock) -> None:
        self.ranks: list[Rank] = []
        self.times = times
        self._clock = clock
        self._run: Run | None = None
        self._awake = False

    @property
    def steps_done(self) -> int:
        """How many steps of the run under way have ended. The ranks hear of them only when the last one has."""
        if not (run := self._run):
            return 0
        return max(0, int((self._clock.now - run.began_at - run.pause) / run.step_seconds))

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._clock.call_at(self._clock.now, self._begin)
        elif (run := self._run) and run.steps > 1:
            steps = max(1, math.ceil((self._clock.now - run.began_at) / run.step_seconds))
            if steps < run.steps:
                run.steps = steps
                self._clock.call_at(
                    max(self._clock.now, run.began_at + steps * run.step_seconds), partial(self._end, run)
                )

    def _begin(self) -> None:
        now, cost = self._clock.now, self.times.fit.model
        loads = [rank.take_streams() for rank in self.ranks]
        pause = max(rank.pause for rank in self.ranks)
        group = GroupLoad.of(loads, cost) if len(loads) > 1 else None
        steps = min([rank.plan(group) for rank in self.ranks])
        if steps == math.inf:
            self._awake = False
            return
        work = together([rank.work(int(steps)) for rank in self.ranks], cost)
        seconds = self.times.run(work, now)
        self._run = Run(now, pause, seconds, int(steps))
        self._clock.call_at(now + pause + steps * seconds, partial(self._end, self._run))

    def _end(self, run: Run) -> None:
        if run is not self._run:
            return  # it was cut short, and has ended already
        self._run = None
        for rank in self.ranks:
            rank.end(run)
        self._begin()
