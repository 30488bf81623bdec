"""Times an engine's steps for its cost model."""

import time
from collections import deque
from collections.abc import Callable

from baton.scheduling.fit import StepWork


class StepClock:
    def __init__(self) -> None:
        self.steps_ended = 0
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
        self._under_way.append((began, work))

    def end(self) -> tuple[StepWork | None, float]:
        """The oldest step's work and seconds. Steps overlap on a GPU."""
        (began, work), now = self._under_way.popleft(), self._now()
        seconds, self._last_end = now - max(began, self._last_end), now
        self.steps_ended += 1
        return work, seconds
