"""How long a step may be when one prompt has the worker to itself."""

import math

from baton.scheduling.cost import CostModel

MAX_LONE_STEP_SECONDS = 1.25


class LoneSteps:
    """Long steps save fixed costs, and short ones save the wait of a request that arrives meanwhile.

    If one arrives every T seconds, steps of sqrt(2 T x the fixed cost) make the sum of both least. The time since the
    worker's requests last overlapped stands in for T.
    """

    def __init__(self) -> None:
        self.most_seconds = MAX_LONE_STEP_SECONDS
        self._overlapped_at: float | None = None

    def seconds(self, cost: CostModel, now: float, *, is_alone: bool) -> float:
        """Call it for each step that has a prompt to prefill."""
        if not is_alone:
            self._overlapped_at = now
        if self._overlapped_at is None:
            return self.most_seconds
        return min(math.sqrt(2 * (now - self._overlapped_at) * cost.step), self.most_seconds)
