"""Which prompts the watchdog takes to be waiting in line, and which to be stalled."""

from unittest.mock import Mock

import pytest

from baton.common.settings import WorkerSettings
from baton.v1.types_pb2 import Job, TokenLog
from baton.worker.jobs import JobTable
from baton.worker.watchdog import Watchdog


@pytest.mark.parametrize(
    ("arrivals", "stalled"),
    [
        ([("moving", "a", 1000), ("prompt", "b", 0)], []),
        ([("moving", "a", 1000), ("prompt", "a", 0)], []),
        ([("prompt", "a", 0), ("moving", "a", -1)], []),
        ([("prompt", "a", 0), ("moving", "b", 0), ("urgent prompt", "a", -1)], []),
        ([("prompt", "a", 0), ("moving", "a", 0)], ["prompt"]),
        ([("prompt", "b", 0), ("moving", "a", -1000)], ["prompt"]),
    ],
)
def test_a_priority_counts_only_among_one_callers_jobs(arrivals, stalled):
    watchdog, jobs = Watchdog(WorkerSettings(hang_seconds=1), bool), JobTable(Mock(), Mock())
    for name, caller, priority in arrivals:
        jobs.add(Job(job_id=name, caller=caller, log=TokenLog(priority=priority)), "generation", Mock())
    for _ in range(200):
        jobs.active["moving"].has_progressed = True
        found = watchdog.stalled_jobs(jobs.active)
    assert found == stalled
