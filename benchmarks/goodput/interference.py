"""Notices when something else uses the benchmark's cores, which spoils a measurement."""

import contextlib
import time
from collections.abc import Sequence

import psutil


class InterferenceMeter:
    """Start it once the servers are up, and read it before they stop."""

    def __init__(self, cores: Sequence[int]) -> None:
        self._cores = cores
        self._started = time.monotonic()
        self._earlier_seconds = self._foreign_seconds()

    def share(self) -> float:
        """The share of the cores' time that went to other processes, or to the hypervisor."""
        available = (time.monotonic() - self._started) * len(self._cores)
        return round(max(0.0, self._foreign_seconds() - self._earlier_seconds) / available, 3)

    def _foreign_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        seconds = sum(core.user + core.nice + core.system + core.steal for core in (times[i] for i in self._cores))
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                own = process.cpu_times()
                seconds -= own.user + own.system + own.children_user + own.children_system
        return seconds
