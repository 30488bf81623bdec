"""The statuses of a job, as its router and its worker each follow it."""

from enum import Enum


class JobStatus(Enum):
    """The values of the final statuses label a worker's metrics and spans."""

    STARTING = "starting"  # it waits, fetches KV or prefills, and has had no output
    STREAMING = "streaming"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return not TRANSITIONS[self]

    def to(self, new: "JobStatus") -> "JobStatus":
        if new not in TRANSITIONS[self]:
            raise RuntimeError(f"{self} cannot become {new}")
        return new


TRANSITIONS: dict[JobStatus, set[JobStatus]] = {
    JobStatus.STARTING: {JobStatus.STREAMING, JobStatus.FAILED, JobStatus.CANCELLED},
    JobStatus.STREAMING: {JobStatus.FINISHED, JobStatus.FAILED, JobStatus.CANCELLED},
    JobStatus.FINISHED: set(),
    JobStatus.FAILED: set(),
    JobStatus.CANCELLED: set(),
}
