"""The jobs that a worker has taken, and whose they are."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.common.job_status import JobStatus
from baton.common.tracing import Span, Tracer
from baton.v1 import types_pb2 as pb
from baton.worker.metrics import WorkerMetrics

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class ActiveJob:
    phase: str  # "context" or "generation"
    request_id: str
    router_id: str
    load: pb.Load
    open_choices: set[int]
    on_output: Callable[[pb.Output], None]
    span: Span
    is_slow: bool
    caller: str
    priority: int
    is_flex: bool = False
    status: JobStatus = JobStatus.STARTING
    past_start: asyncio.Event = field(default_factory=asyncio.Event)  # set once it is no longer STARTING
    has_progressed: bool = False  # since the watchdog last looked
    stalled_seconds: float = 0.0
    output_tokens: int = 0
    prefilled_tokens: int = 0
    handle: bytes = b""  # set once the engine has pinned its prefill

    @property
    def is_starting(self) -> bool:
        return self.status is JobStatus.STARTING

    @property
    def is_starting_slowly(self) -> bool:
        return self.is_slow and self.is_starting

    def enter(self, status: JobStatus) -> None:
        self.status = self.status.to(status)
        self.past_start.set()

    def note_prefilled(self, tokens: int) -> None:
        self.has_progressed |= tokens != self.prefilled_tokens
        self.prefilled_tokens = tokens

    @property
    def prefill_left(self) -> int:
        return max(0, self.load.prefill_tokens - self.prefilled_tokens) if self.is_starting else 0


class JobTable:
    """A job leaves the table exactly once: with its last output, a failure, or a stop."""

    def __init__(self, metrics: WorkerMetrics, tracer: Tracer) -> None:
        self.active: dict[str, ActiveJob] = {}
        self._metrics = metrics
        self._tracer = tracer

    def add(self, job: pb.Job, phase: str, on_output: Callable[[pb.Output], None]) -> ActiveJob:
        request_id = job.log.request_id.partition(".")[0]
        span = self._tracer.start("prefill" if phase == "context" else "generate", job.log.traceparent, request_id)
        load = pb.Load()
        load.CopyFrom(job.load)  # a reference would keep the whole prompt alive
        choices = {choice.index for choice in job.log.choices}
        is_slow, priority = job.log.slow_start, job.log.priority
        active = ActiveJob(
            phase, request_id, job.router_id, load, choices, on_output, span, is_slow, job.caller, priority, job.is_flex
        )
        self.active[job.job_id] = active
        return active

    def deliver(self, output: pb.Output) -> None:
        job = self.active.get(output.job_id)
        if job is None:
            return
        job.has_progressed = True
        job.output_tokens += len(output.token_ids)
        if output.HasField("failure"):
            level = logging.INFO if output.failure.code == pb.FAILURE_CODE_INVALID else logging.WARNING
            logger.log(level, "A job failed: %s", output.failure.message, extra={"request_id": job.request_id})
            self.end(output.job_id, JobStatus.FAILED)
        else:
            if job.is_starting:
                job.enter(JobStatus.STREAMING)
            if output.HasField("timings"):
                self.close_choice(output.job_id, output.choice)
        job.on_output(output)

    def close_choice(self, job_id: str, choice: int) -> None:
        if job := self.active.get(job_id):
            job.open_choices.discard(choice)
            if not job.open_choices:
                self.end(job_id, JobStatus.CANCELLED if job.is_starting else JobStatus.FINISHED)

    def fail(self, job_id: str, code: pb.FailureCode.ValueType, message: str) -> None:
        self.deliver(pb.Output(job_id=job_id, failure=pb.Failure(code=code, message=message)))

    def end(self, job_id: str, status: JobStatus) -> None:
        if job := self.active.pop(job_id, None):
            job.enter(status)
            job.span.end(status.value)
            self._metrics.count_job(job.phase, status.value)

    def of_tier(self, *, is_flex: bool) -> list[ActiveJob]:
        return [job for job in self.active.values() if job.is_flex == is_flex]

    def load_of_others(self, router_id: str, *, is_flex: bool = False) -> pb.Load:
        others = [job for job in self.of_tier(is_flex=is_flex) if job.router_id != router_id]
        return pb.Load(
            streams=sum(job.load.streams for job in others),
            kv_tokens=sum(job.load.kv_tokens for job in others),
            prefill_tokens=sum(job.prefill_left for job in others),
        )

    def grown_tokens(self) -> int:
        return sum(min(job.output_tokens, job.load.growth_tokens) for job in self.of_tier(is_flex=False))

    def prefilled_for(self, router_id: str, *, is_flex: bool = False) -> int:
        mine = (job for job in self.of_tier(is_flex=is_flex) if job.router_id == router_id and job.is_starting)
        return sum(job.load.prefill_tokens - job.prefill_left for job in mine)
