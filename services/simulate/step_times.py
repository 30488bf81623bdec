"""How long a simulated engine's steps take, and what it learns from them."""

import math
import random

from baton.scheduling.cost import CostModel
from baton.scheduling.fit import CostFit, StepWork

# A shared core stays slow or fast for some seconds, so this much of the variance lasts from step to step.
_LASTING_SHARE, _LASTING_SECONDS = 0.5, 5.0
_REFIT_SECONDS = 10.0
_CALIBRATION = (StepWork(32, 512), StepWork(128, 8192), StepWork(0, 0, 1, 2), StepWork(0, 0, 8, 16))


class StepTimes:
    """With noise, the engine plans by a fit to its own steps, as a real one does. Without, it knows its costs."""

    def __init__(self, cost: CostModel, noise: float, seed: int) -> None:
        self.fit = CostFit(cost, noise)
        self._cost = cost
        self._noise = noise
        self._rng = random.Random(seed)
        self._drift = self._last_step_at = self._refitted_at = 0.0
        for work in _CALIBRATION if noise else ():
            self.fit.add_step(work, work.seconds(cost))

    def run(self, work: StepWork, now: float) -> float:
        """The seconds of a step that begins now."""
        seconds = work.seconds(self._cost)
        if not self._noise:
            return seconds
        kept = math.exp((self._last_step_at - now) / _LASTING_SECONDS)
        self._drift, self._last_step_at = kept * self._drift + math.sqrt(1 - kept**2) * self._rng.gauss(), now
        draw = math.sqrt(_LASTING_SHARE) * self._drift + math.sqrt(1 - _LASTING_SHARE) * self._rng.gauss()
        seconds *= math.exp(self._noise * draw)
        self.fit.add_step(work, seconds)
        if now > self._refitted_at + _REFIT_SECONDS:
            self._refitted_at = now
            self.fit.refit()
        return seconds
