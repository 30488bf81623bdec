"""A small shared file in which the CPU engines of one machine say which cores they are using.

Every entry is a time at which it lapses, so an engine that dies or freezes holds nothing. There is no lock: when two
engines take a core at once, they share it for one step.
"""

import os
import time
from collections.abc import Collection

import numpy as np

_POLL_SECONDS = 0.001
_ENTRY = np.dtype([("busy_until", float), ("lent_until", float)])


class CoreTable:
    def __init__(self, path: str, own: Collection[int]) -> None:
        with open(path, "ab") as file:
            file.truncate(os.sysconf("SC_NPROCESSORS_CONF") * _ENTRY.itemsize)
        table = np.asarray(np.memmap(path, _ENTRY, "r+"))
        self._busy_until, self._lent_until = table["busy_until"], table["lent_until"]
        self._own = list(own)
        self.keep_own(0.0)
        self.give_back(self._own)  # the file may be from before a reboot, when the clock began again

    def keep_own(self, seconds: float) -> None:
        self._busy_until[self._own] = time.monotonic() + seconds

    def idle_cores(self) -> list[int]:
        """The idle cores of other engines. A core that no engine has ever used is not lent."""
        now = time.monotonic()
        is_idle = (self._busy_until > 0) & (self._busy_until < now) & (self._lent_until < now)
        is_idle[self._own] = False
        return [int(core) for core in is_idle.nonzero()[0]]

    def has_busy_neighbour(self) -> bool:
        is_busy = self._busy_until > time.monotonic()
        is_busy[self._own] = False
        return bool(is_busy.any())

    def borrow(self, cores: list[int], seconds: float) -> None:
        self._lent_until[cores] = time.monotonic() + seconds

    def give_back(self, cores: list[int]) -> None:
        self._lent_until[cores] = 0.0

    def wait_for_own(self, most_seconds: float) -> None:
        """Waits for the step that borrowed this engine's cores. Sharing a core would cost both engines more."""
        deadline = time.monotonic() + most_seconds
        while time.monotonic() < min(self._lent_until[self._own].max(), deadline):
            time.sleep(_POLL_SECONDS)
