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
        self.last_prefill: tuple[StepWork, float] | None = None  # the last step with prefill, and its seconds
        self._now: Callable[[], float] = time.monotonic
        self._under_way: deque[tuple[float, StepWork | None, bool]] = deque()
        self._last_end = 0.0

    @property
    def steps_begun(self) -> int:
        return self.steps_ended + len(self._under_way)

    def now(self) -> float:
        return self._now()

    def go_by(self, now: Callable[[], float]) -> None:
        """Switches to another clock. Call it while no step is under way."""
        self._now, self._last_end = now, 0.0

    def begin(
        self, began: float, work: StepWork | None, *, encodes_media: bool = False, has_flex: bool = False
    ) -> None:
        """The cost model cannot predict a step that encodes media, so such a step borrows no cores.

        Nor does one with flex work and a prefill, as a request for the cores' owner would have to wait long for it.
        """
        if self.lending and work:
            planned = self._now()
            self.lending.begin_step(work, may_borrow=not (encodes_media or (has_flex and work.prefill_tokens)))
            began += self._now() - planned  # a wait for its cores is no cost of the step
        self._under_way.append((began, work, encodes_media))

    def rest(self) -> None:
        """Call it when the engine has no work left."""
        if self.lending:
            self.lending.offer_own()

    def end(self) -> tuple[StepWork | None, float]:
        """Ends the oldest step (on a GPU they overlap). The work is None if the cost model must not learn from it."""
        (began, work, encodes_media), now = self._under_way.popleft(), self._now()
        seconds, self._last_end = now - max(began, self._last_end), now
        self.steps_ended += 1
        if work and work.prefill_tokens and seconds:
            self.last_prefill = work, seconds
        has_borrowed = self.lending and work and self.lending.end_step(work, seconds)
        return None if has_borrowed or encodes_media else work, seconds
