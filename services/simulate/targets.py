"""Which simulated requests are good."""

from dataclasses import dataclass

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets, default_first_token_target
from baton.simulate.request import Job


@dataclass(frozen=True, slots=True)
class Targets:
    """Latency targets in seconds. A missing one is the default for a worker with the `unloaded` costs."""

    unloaded: CostModel
    first_token: float | None = None
    gap: float | None = None

    def first_token_holds(self, job: Job) -> bool:
        target = self.first_token or default_first_token_target(self.unloaded, job.request.prompt_tokens)
        return job.first_token_seconds is not None and job.first_token_seconds <= target

    def gap_holds(self, job: Job) -> bool:
        return job.finished_at is not None and job.longest_gap <= GapTargets.of(self.unloaded, self.gap).longest

    def is_good(self, job: Job) -> bool:
        return self.first_token_holds(job) and self.gap_holds(job)
