"""Lets a CPU engine run a step on the cores of idle engines as well as its own."""

import contextlib
import os

import torch

from baton.engine.platform.core_table import CoreTable
from baton.scheduling.borrowing import BorrowingGain
from baton.scheduling.fit import CostFit, StepWork
from baton.scheduling.lone_steps import MAX_LONE_STEP_SECONDS

# An engine that has work begins its next step well within this time.
_BETWEEN_STEPS_SECONDS = 0.02
# A step that takes this many times its predicted time has stalled, and its entries in the table lapse.
_STALLED_FACTOR = 3


class CoreLending:
    def __init__(self, table_path: str, fit: CostFit) -> None:
        self._own, self._own_threads = os.sched_getaffinity(0), torch.get_num_threads()
        self._table = CoreTable(table_path, self._own)
        self._fit = fit
        self._gain = BorrowingGain()
        self._idle: list[int] = []
        self._borrowed: list[int] = []

    @property
    def has_busy_neighbour(self) -> bool:
        return self._table.has_busy_neighbour()

    def begin_step(self, work: StepWork, *, may_borrow: bool) -> None:
        predicted = work.seconds(self._fit.at_present)
        self._table.keep_own(MAX_LONE_STEP_SECONDS + _STALLED_FACTOR * predicted)
        self._table.wait_for_own(MAX_LONE_STEP_SECONDS)
        self._idle = self._table.idle_cores() if may_borrow else []
        borrowed = self._idle if self._idle and self._gain.should_borrow(work, len(self._idle)) else []
        self._table.borrow(borrowed, _STALLED_FACTOR * predicted)
        if borrowed != self._borrowed:
            self._borrowed = borrowed
            _run_on(self._own.union(borrowed), self._own_threads + len(borrowed))

    def end_step(self, work: StepWork, seconds: float) -> bool:
        """Returns whether the step ran on borrowed cores."""
        self._table.give_back(self._borrowed)
        self._table.keep_own(_BETWEEN_STEPS_SECONDS)
        if self._idle:
            ratio = seconds / work.seconds(self._fit.model_for(adapters=work.has_adapter))
            self._gain.add_step(work, len(self._idle), ratio, borrowed=bool(self._borrowed))
        return bool(self._borrowed)

    def offer_own(self) -> None:
        """A client's next request may reach another engine sooner than the pause between two steps would end."""
        self._table.keep_own(0.0)


def _run_on(cores: set[int], threads: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    torch._C.set_num_threads(threads)  # vLLM makes `torch.set_num_threads` do nothing
