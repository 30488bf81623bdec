"""Notices what spoils a run: other users of the cores, and a host that has become slower."""

import contextlib
import os
import time
from collections.abc import Sequence

import numpy as np
import psutil

_MATRIX = np.ones((256, 256), np.float32)
_PRODUCTS = 20
_STREAMED_FLOATS = 32 << 20


def probe_seconds(cores: Sequence[int]) -> float:
    """The time of a fixed task of arithmetic and memory reads. A neighbour on the host shows in no CPU counter."""
    streamed = np.ones(_STREAMED_FLOATS, np.float32)
    allowed = os.sched_getaffinity(0)
    start = time.perf_counter()
    try:
        for core in cores:
            os.sched_setaffinity(0, {core})
            for _ in range(_PRODUCTS):
                np.einsum("ij,jk", _MATRIX, _MATRIX)  # unlike `@`, it stays on this thread
            streamed.max()
    finally:
        os.sched_setaffinity(0, allowed)
    return round(time.perf_counter() - start, 4)


class InterferenceMeter:
    """Start it once the servers are up, and read it before any stops."""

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
