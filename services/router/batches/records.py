"""What is stored about a file and about a batch. A change that old records do not fit needs a new `storage.FORMAT`."""

import secrets
import time
from enum import StrEnum

import msgspec
from msgspec.structs import replace

FILE_PREFIX, BATCH_PREFIX, MESSAGE_BATCH_PREFIX = "file-", "batch_", "msgbatch_"
ID_DIGITS = 30
_TIME_DIGITS = 14


def new_id(prefix: str) -> str:
    """Ids sort by their time, so a list is paged without reading its records."""
    return f"{prefix}{time.time_ns() // 1000:0{_TIME_DIGITS}x}{secrets.token_hex((ID_DIGITS - _TIME_DIGITS) // 2)}"


def age_of(id: str) -> float:
    return time.time() - int(id[-ID_DIGITS:][:_TIME_DIGITS], 16) / 1e6


class File(msgspec.Struct, frozen=True, tag="file"):
    id: str
    owner: str
    filename: str
    purpose: str
    size: int
    created_at: float
    kept_until: float


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    CANCELLING = "cancelling"
    FINALIZING = "finalizing"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


TRANSITIONS = {
    Status.VALIDATING: {Status.IN_PROGRESS, Status.CANCELLING, Status.FAILED},
    Status.IN_PROGRESS: {Status.FINALIZING, Status.CANCELLING},
    Status.CANCELLING: {Status.CANCELLED},
    Status.FINALIZING: {Status.COMPLETED, Status.EXPIRED, Status.FAILED},
}


class Outcome(StrEnum):
    """How a line has ended."""

    SUCCEEDED = "succeeded"
    ERRORED = "errored"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Problem(msgspec.Struct, frozen=True):
    """Why a whole batch has failed."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Batch(msgspec.Struct, frozen=True, kw_only=True, tag="batch"):
    id: str
    owner: str
    credential: str
    endpoint: str
    input_file_id: str = ""
    input_bytes: int
    completion_window: str
    metadata: dict[str, str] | None = None
    created_at: float
    expires_at: float
    output_seconds: int  # for how long its results are kept

    number: int = 0  # of the entry of the log that has this state
    router: str = ""  # the router that has claimed it, if any has
    claim: str = ""  # differs for each claim
    status: Status = Status.VALIDATING
    entered_at: dict[Status, float] = {}
    problem: Problem | None = None

    total: int = 0
    model: str | None = None  # the served model of its first line
    known_models: tuple[str, ...] = ()  # the names in its lines that were served when it was checked
    counts: dict[Outcome, int] = {}
    tokens: dict[str, int] = {}
    answer_bytes: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def is_of_messages(self) -> bool:
        """Whether it came through Anthropic's API."""
        return self.id.startswith(MESSAGE_BATCH_PREFIX)

    @property
    def has_ended(self) -> bool:
        return self.status not in TRANSITIONS

    @property
    def unanswered(self) -> int:
        return self.total - sum(self.counts.values())

    @property
    def kept_until(self) -> float:
        return self.entered_at[self.status] + self.output_seconds if self.has_ended else float("inf")

    def before_end(self) -> "Batch":
        times = {status: time for status, time in self.entered_at.items() if status in TRANSITIONS}
        return replace(self, status=[Status.VALIDATING, *times][-1], entered_at=times)

    def may_enter(self, status: Status) -> bool:
        return status in TRANSITIONS.get(self.status, ())

    def entering(self, status: Status) -> "Batch":
        if not self.may_enter(status):
            raise ValueError(f"a batch cannot go from {self.status} to {status}")
        return replace(self, status=status, entered_at=self.entered_at | {status: time.time()})
