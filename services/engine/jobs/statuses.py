"""The statuses of a job, of a choice and of a request in the scheduler's queue, and the moves between them."""

from enum import Enum, auto
from typing import TypeVar


class JobStatus(Enum):
    FETCHING = auto()  # its first choice has yet to read a handle's blocks
    RUNNING = auto()
    ENDED = auto()


class ChoiceStatus(Enum):
    STARTING = auto()  # has had no output from this engine
    PREFILL_ONLY = auto()  # like STARTING, in a job that stops after one token
    DECODING = auto()
    HANDED_OFF = auto()  # has had its one token, and another worker will go on
    FINISHED = auto()
    ABORTED = auto()


class QueueStatus(Enum):
    """What vLLM's own `RequestStatus` does not tell about a request that waits."""

    QUEUED = auto()  # new or preempted, and a tier may have its KV
    TO_COMPUTE = auto()  # no tier has it
    NO_ROOM = auto()  # was offered to vLLM, which left it waiting
    ADMITTED = auto()  # holds blocks


TRANSITIONS: dict[Enum, set[Enum]] = {
    JobStatus.FETCHING: {JobStatus.RUNNING, JobStatus.ENDED},
    JobStatus.RUNNING: {JobStatus.ENDED},
    JobStatus.ENDED: set(),
    ChoiceStatus.STARTING: {ChoiceStatus.DECODING, ChoiceStatus.FINISHED, ChoiceStatus.ABORTED},
    ChoiceStatus.PREFILL_ONLY: {ChoiceStatus.HANDED_OFF, ChoiceStatus.FINISHED, ChoiceStatus.ABORTED},
    ChoiceStatus.DECODING: {ChoiceStatus.FINISHED, ChoiceStatus.ABORTED},
    ChoiceStatus.HANDED_OFF: set(),
    ChoiceStatus.FINISHED: set(),
    ChoiceStatus.ABORTED: set(),
    QueueStatus.QUEUED: {QueueStatus.TO_COMPUTE, QueueStatus.NO_ROOM, QueueStatus.ADMITTED},
    QueueStatus.TO_COMPUTE: {QueueStatus.NO_ROOM, QueueStatus.ADMITTED},
    QueueStatus.NO_ROOM: {QueueStatus.ADMITTED},
    QueueStatus.ADMITTED: {QueueStatus.QUEUED},
}

S = TypeVar("S", bound=Enum)


def transition(old: S, new: S) -> S:
    """Returns `new`. A transition that is not in the table is a bug, and ends the engine."""
    if new not in TRANSITIONS[old]:
        raise RuntimeError(f"{old} cannot become {new}")
    return new


def is_final(status: Enum) -> bool:
    return not TRANSITIONS[status]
