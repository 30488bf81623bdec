"""A Generate call to one worker, and the jobs on it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from baton.common.job_status import JobStatus
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.verify import FINISH_REASONS
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import GenerateRequest, Start, Stop

# Takes an output and its tokens, and returns whether the engine or a stop string has ended its choice.
Sink = Callable[[pb.Output, list[int]], bool]

_MAX_BATCH_BYTES = 1 << 20
_STARTING = JobStatus.STARTING  # read at every token, and an enum is slow to look a member up


class GenerateCall:
    """Batches the commands that have not been sent yet. Stops go first, and a stop cancels its job's unsent start."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}  # the running jobs, the oldest first
        self._starts: dict[str, Start] = {}
        self._stops: list[Stop] = []
        self._filled = asyncio.Event()
        self._is_closed = False

    def start(self, start: Start) -> None:
        self._starts[start.job.job_id] = start
        self._filled.set()

    def stop(self, stop: Stop) -> None:
        if self._starts.pop(stop.job_id, None) is None:
            self._stops.append(stop)
            self._filled.set()

    def close(self) -> None:
        """Ends `batches`. Otherwise gRPC would wait for the next batch even after the call has failed."""
        self._is_closed = True
        self._filled.set()

    async def batches(self) -> AsyncIterator[GenerateRequest]:
        while await self._filled.wait() and not self._is_closed:
            batch, self._stops, size = GenerateRequest(stops=self._stops), [], 0
            while self._starts and size < _MAX_BATCH_BYTES:
                batch.starts.append(self._starts.pop(next(iter(self._starts))))
                size += batch.starts[-1].ByteSize()
            if not self._starts:
                self._filled.clear()
            yield batch


class Job:
    """Outputs go straight to the sink, so the job's owner sleeps until it ends or should move. The owner closes it.

    `on_first_output` runs just before that output is passed on, since it may already end the request.
    """

    def __init__(
        self, job: pb.Job, worker: str, call: GenerateCall, sink: Sink, on_first_output: Callable[[], None] | None
    ) -> None:
        self.id, self.is_flex = job.job_id, job.is_flex
        self.status = JobStatus.STARTING
        self.reason_to_move = pb.FAILURE_CODE_DRAINED
        self._worker = worker
        self._sink = sink
        self._call = call
        self._open = {choice.index for choice in job.log.choices}
        self._is_pooling = job.log.params.HasField("pooling")
        self._on_first_output = on_first_output
        self._wakes = asyncio.Event()
        self._error: Exception | None = None
        call.jobs[self.id] = self

    async def wait_for_wake(self) -> bool:
        """Returns true if the job is woken while it runs, and false at its end. Raises its failure."""
        if not self.status.is_final:
            await self._wakes.wait()
            self._wakes.clear()
        if self._error:
            raise self._error
        return not self.status.is_final

    def wake(self) -> None:
        self._wakes.set()

    def ask_to_move(self, reason: pb.FailureCode.ValueType) -> None:
        self.reason_to_move = reason
        self.wake()

    def take(self, output: pb.Output) -> None:
        tokens = output.token_ids[:]  # a list, which is far quicker to read than the message's field
        if not tokens and output.HasField("failure"):
            self.fail(output.failure.code, output.failure.message)
        elif not (tokens or self._is_pooled(output)) or output.finish_reason not in FINISH_REASONS:
            self.fail(pb.FAILURE_CODE_BAD_REPLY, "Generate's output has no token_ids, or an unknown finish_reason")
        elif output.choice in self._open:  # a stopped choice may have tokens on their way
            try:
                if self.status is _STARTING:
                    self._begin_streaming()
                ended = self._sink(output, tokens)
            except Exception as error:  # it must end this request alone, not the call that carries the others
                self._end(JobStatus.FAILED, error)
                return
            if ended:
                self._close_choice(output)

    def fail(self, code: pb.FailureCode.ValueType, message: str) -> None:
        self._end(JobStatus.FAILED, WorkerFailure(self._worker, code, message))

    def close(self) -> None:
        self._end(JobStatus.CANCELLED)

    def _begin_streaming(self) -> None:
        self.status = self.status.to(JobStatus.STREAMING)
        if self._on_first_output:
            self._on_first_output()

    def _is_pooled(self, output: pb.Output) -> bool:
        return self._is_pooling and output.HasField("pooled")

    def _close_choice(self, output: pb.Output) -> None:
        self._open.remove(output.choice)
        if not output.finish_reason:
            self._call.stop(Stop(job_id=self.id, choice=output.choice))
        if not self._open:
            self._end(JobStatus.FINISHED)

    def _end(self, status: JobStatus, error: Exception | None = None) -> None:
        """Only the first end counts. It stops whatever still runs, and later outputs are dropped."""
        if self.status.is_final:
            return
        self.status, self._error = self.status.to(status), error
        del self._call.jobs[self.id]
        if self._open:
            self._open.clear()
            self._call.stop(Stop(job_id=self.id))
        self.wake()
