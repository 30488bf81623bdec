"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def call_at(self, seconds: float, action: Callable[[], None]) -> None:
        """Actions that are due together run in the order in which they were given."""
        heapq.heappush(self._events, (seconds, next(self._order), action))

    def run(self) -> None:
        """Returns once nothing is left to do."""
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
