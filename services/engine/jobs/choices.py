"""What Baton keeps about each choice of a job. A choice is one request of vLLM's."""

import time
from dataclasses import dataclass, field

from vllm.v1.request import Request

from baton.engine.jobs.statuses import ChoiceStatus, QueueStatus, transition
from baton.v1.types_pb2 import Job, Timings, Usage

# The key of a choice's earlier output in `extra_args`, the only field in which Baton's data reaches a model runner.
EARLIER_TOKENS = "baton_earlier_tokens"


@dataclass(slots=True)
class ChoiceState:
    """A vLLM request's `baton` attribute."""

    job_id: str
    index: int
    max_tokens: int
    status: ChoiceStatus = ChoiceStatus.STARTING
    queue_status: QueueStatus = QueueStatus.QUEUED
    adapter_revision: str = ""

    # Its deadlines.
    is_flex: bool = False  # then it has none
    caller: str = ""
    first_token_target: float | None = None  # the default, which the router sets
    own_first_token_target: float | None = None  # the request's own, if it brought one
    own_pace: float | None = None  # the request's own target, in seconds for each token
    waiting_since: float = field(default_factory=time.monotonic)  # its arrival at the router, or last preemption
    restore_deadline: float | None = None  # when it stops waiting for the disk and computes instead

    # The prompt's blocks, which the choices of a job share.
    first_choice: Request | None = None  # None in the first choice itself
    pinned_block_ids: tuple[list[int], ...] = ()  # by group of layers, once a first choice has been pinned
    copy_tokens: range = range(0)  # the positions whose KV it copies from the first choice

    # Where its KV came from.
    cached_tokens: int = 0
    fetched_tokens: int = 0
    restored_tokens: int = 0
    fetches_a_prefix: bool = False  # a fetched prefix counts as a cache hit, and a hand-off does not
    lost_tokens: int = 0  # what it had computed when it was preempted, until it runs again
    recomputed_tokens: int = 0
    reported_preemptions: int = 0

    # Its timings.
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    fetch_seconds: float = 0.0
    first_output_at: float | None = None

    def take_targets(self, job: Job) -> None:
        self.caller, self.first_token_target = job.caller, job.first_token_target_seconds or None
        self.own_first_token_target, self.own_pace = job.own_first_token_seconds or None, job.own_pace_seconds or None
        self.waiting_since, self.is_flex = self.queued_at - job.waited_seconds, job.is_flex

    def become(self, status: ChoiceStatus) -> None:
        self.status = transition(self.status, status)

    def move_in_queue(self, status: QueueStatus) -> None:
        self.queue_status = transition(self.queue_status, status)

    def note_admission(self, known_tokens: int, now: float) -> None:
        """`known_tokens` are those that it need not compute, wherever their KV comes from."""
        self.move_in_queue(QueueStatus.ADMITTED)
        if self.started_at is None:
            self.started_at = now
            not_local = self.fetched_tokens + self.restored_tokens + len(self.copy_tokens)
            self.cached_tokens = max(0, known_tokens - not_local)
        self.recomputed_tokens += max(0, self.lost_tokens - known_tokens)
        self.lost_tokens = 0

    def note_preemption(self, computed_tokens: int, now: float) -> None:
        """Restarts its first-token deadline. Otherwise it would already be late, and be scheduled last."""
        self.move_in_queue(QueueStatus.QUEUED)
        self.lost_tokens, self.waiting_since = computed_tokens, now

    @property
    def shares_from(self) -> Request | None:
        """The job's first choice, unless its blocks are gone."""
        first = self.first_choice
        return first if first and (not first.is_finished() or first.baton.pinned_block_ids) else None

    @property
    def has_given_up_restore(self) -> bool:
        return self.restore_deadline is not None and time.monotonic() > self.restore_deadline

    def usage(self, tokens: int) -> Usage:
        """Says where the KV of the log's first `tokens` came from."""
        local = min(self.cached_tokens, tokens)
        fetched = min(self.fetched_tokens, tokens - local)
        restored = min(self.restored_tokens, tokens - local - fetched)
        prefix = fetched if self.fetches_a_prefix else 0
        return Usage(
            cached_tokens=local + prefix + restored,
            pulled_tokens=prefix,
            restored_tokens=restored,
            transferred_tokens=fetched - prefix,
            computed_tokens=tokens - local - fetched - restored,
            transfer_seconds=self.fetch_seconds,
        )

    def timings(self, now: float) -> Timings:
        started, first = self.started_at or now, self.first_output_at or now
        return Timings(
            queue_seconds=started - self.queued_at,
            transfer_seconds=self.fetch_seconds,
            prefill_seconds=max(0.0, first - started - self.fetch_seconds),
            decode_seconds=now - first,
        )
