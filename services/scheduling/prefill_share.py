"""The share of its recent time that a worker has spent on prefill. Its streams stand still for that share."""

import math

_MEMORY_SECONDS = 10.0


class PrefillShare:
    def __init__(self) -> None:
        self._share = self._added_at = 0.0

    def add(self, prefill_seconds: float, now: float) -> None:
        self._share, self._added_at = self.at(now) + prefill_seconds / _MEMORY_SECONDS, now

    def at(self, now: float) -> float:
        return min(self._share * math.exp((self._added_at - now) / _MEMORY_SECONDS), 1.0)
