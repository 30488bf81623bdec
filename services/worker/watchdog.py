"""Notices an engine that has gone silent, and jobs that get nowhere on one that has not."""

import itertools
import math
from collections.abc import Callable, Mapping

from baton.common.settings import WorkerSettings
from baton.worker.jobs import ActiveJob

TICK_SECONDS = 0.25
# How much longer than a step an image, a grammar, an adapter or a compiler may take.
_SLOW_FACTOR = 24
_LONGEST_HEARTBEAT_SECONDS = 1.0


class Watchdog:
    """Time is counted in ticks, so that a pause of this process is not blamed on the engine."""

    def __init__(self, settings: WorkerSettings, has_compiled: Callable[[], bool]) -> None:
        self._hang_seconds = settings.hang_seconds
        self._slow_seconds = _SLOW_FACTOR * settings.hang_seconds
        self._standstill_seconds = settings.hang_seconds + settings.lease_seconds  # a transfer has its own deadline
        self._has_compiled = has_compiled
        self._silence = self._standstill = 0.0
        self._since_slow_work = self._since_excuse = math.inf
        self._patience = self._hang_seconds

    def heard(self) -> None:
        self._silence, self._patience = 0.0, self._hang_seconds

    def expect_slow_work(self) -> None:
        """Call it when the client of slow work has left. The engine's next event may come from before that work."""
        self._since_slow_work = 0.0

    def why_hung(self, has_slow_work: bool) -> str | None:
        """Call it at every tick. Patience only grows in a silence: a step goes on when its client has left."""
        self._silence += TICK_SECONDS
        self._since_slow_work += TICK_SECONDS
        self._since_excuse += TICK_SECONDS
        if has_slow_work or self._since_slow_work <= self._hang_seconds:
            self._patience, self._since_excuse = self._slow_seconds, 0.0
        elif self._silence > self._patience:
            self._look_for_compiler()
        return f"the engine made no progress for {self._patience:g} s" if self._silence > self._patience else None

    def wait_longer(self) -> bool:
        """Returns whether there was patience left."""
        self._patience = max(self._patience, min(self._silence + self._hang_seconds, self._slow_seconds))
        return self._silence <= self._patience

    def has_excuse(self) -> bool:
        """Whether this engine itself has a reason to be silent, and so to hold up the ranks that step with it."""
        self._look_for_compiler()
        return self._since_excuse <= self._hang_seconds or self._silence < self._patience == self._slow_seconds

    def _look_for_compiler(self) -> None:
        if self._has_compiled():
            self._since_excuse = 0.0
            self.wait_longer()

    def stalled_jobs(self, jobs: Mapping[str, ActiveJob], *, has_peers: bool = False) -> list[str]:
        """Call it at every tick. An engine that `has_peers` runs every step together with other ranks."""
        if self._silence > _LONGEST_HEARTBEAT_SECONDS:
            return []
        others = {job_id: job for job_id, job in jobs.items() if not job.is_flex}
        line_moves, in_line = any(job.has_progressed for job in (others or jobs).values()), _in_line(others)
        if others or line_moves or has_peers:  # flex work gives way to any other job, also to one on another rank
            in_line |= jobs.keys() - others.keys()
        for job_id, job in jobs.items():
            job.stalled_seconds = 0.0 if job.has_progressed or job_id in in_line else job.stalled_seconds + TICK_SECONDS
            job.has_progressed = False
        self._standstill = 0.0 if line_moves or not jobs else self._standstill + TICK_SECONDS
        # While other jobs move, this one may only lack room, or be passed by shorter prompts.
        limit = self._standstill_seconds if self._standstill > self._standstill_seconds else self._slow_seconds
        return [
            job_id
            for job_id, job in jobs.items()
            if job.stalled_seconds > (self._slow_seconds if job.is_starting_slowly else limit)
        ]


def _in_line(jobs: Mapping[str, ActiveJob]) -> set[str]:
    """The starting jobs that wait behind a job that progresses: an earlier one, or their caller's more urgent one.

    `jobs` are in the order of their arrival.
    """
    line = dict(itertools.dropwhile(lambda item: not item[1].has_progressed, jobs.items()))  # from the first that moves
    most_urgent: dict[str, int] = {}
    for job in line.values():
        if job.has_progressed or job.is_starting:
            most_urgent[job.caller] = min(job.priority, most_urgent.get(job.caller, job.priority))
    return {
        job_id
        for job_id, job in jobs.items()
        if job.is_starting and (job_id in line or job.priority > most_urgent.get(job.caller, job.priority))
    }
