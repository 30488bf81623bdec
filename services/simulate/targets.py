"""Which simulated requests are good."""

from dataclasses import dataclass

from baton.scheduling.cost import FIRST_TOKEN_FACTOR, GAP_FACTOR, CostModel
from baton.simulate.request import Job


@dataclass(frozen=True, slots=True)
class Targets:
    """In seconds. One that is not given is a multiple of the request's time alone on a worker, with no cache."""

    unloaded: CostModel
    first_token: float | None = None
    gap: float | None = None

    def first_token_holds(self, job: Job) -> bool:
        alone = self.unloaded.step + self.unloaded.prefill_seconds(job.request.prompt_tokens)
        seconds = job.first_token_seconds
        return seconds is not None and seconds <= (self.first_token or FIRST_TOKEN_FACTOR * alone)

    def gap_holds(self, job: Job) -> bool:
        alone = self.unloaded.decode_seconds(1, job.request.prompt_tokens)
        return job.finished_at is not None and job.longest_gap <= (self.gap or GAP_FACTOR * alone)

    def is_good(self, job: Job) -> bool:
        return self.first_token_holds(job) and self.gap_holds(job)
