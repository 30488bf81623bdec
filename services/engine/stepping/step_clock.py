"""Times an engine's steps for its cost model."""

import time
from collections import deque
from collections.abc import Callable

from baton.engine.platform.lending import CoreLending
from baton.scheduling.fit import StepWork


class StepClock:
    def __init__(self) -> None:
        self.steps_ended = 0
        self.lending: CoreLending | None = None
        self._now: Callable[[], float] = time.monotonic
        self._under_way: deque[tuple[float, StepWork | None]] = deque()
        self._last_end = 0.0

    @property
    def steps_begun(self) -> int:
        return self.steps_ended + len(self._under_way)

    def now(self) -> float:
        return self._now()

    def go_by(self, now: Callable[[], float]) -> None:
        """Call it while no step is under way."""
        self._now, self._last_end = now, 0.0

    def begin(self, began: float, work: StepWork | None) -> None:
        if self.lending and work:
            planned = self._now()
            self.lending.begin_step(work)
            began += self._now() - planned  # a wait for its cores is no cost of the step
        self._under_way.append((began, work))

    def end(self) -> tuple[StepWork | None, float]:
        """The oldest step's seconds, as steps overlap on a GPU, and its work if the cost model is to learn from it."""
        (began, work), now = self._under_way.popleft(), self._now()
        seconds, self._last_end = now - max(began, self._last_end), now
        self.steps_ended += 1
        if self.lending and work and self.lending.end_step(work, seconds):
            return None, seconds  # the model is of the engine's own cores
        return work, seconds
