"""One job on a Generate call, and the batching of a call's commands."""

import asyncio
from collections.abc import AsyncIterator, Callable

from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.verify import FINISH_REASONS
from baton.scheduling.views import WorkerView
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import GenerateRequest, Start, Stop

# Takes an output and its tokens, and returns whether its choice has ended, by the engine's word or by a stop string.
Sink = Callable[[pb.Output, list[int]], bool]
Hook = Callable[["Job"], None]
LeaveHook = Callable[["Job", WorkerView], None]

_MAX_BATCH_BYTES = 1 << 20


class Outbox:
    """Commands that have not been sent yet. Stops go first, and one that meets its own start takes it along."""

    def __init__(self) -> None:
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
        """gRPC goes on waiting for the next batch of a call that has failed."""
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
    """One attempt at a sequence on a worker. Outputs go straight to the sink, so its owner sleeps until the last.

    `on_start` runs just before the first output is passed on, since that output may already end the request.
    `on_leave` runs whenever the job had better leave its worker, for `reason_to_leave`.
    """

    def __init__(
        self, job: pb.Job, worker: str, outbox: Outbox, sink: Sink, on_start: Hook | None, on_leave: LeaveHook | None
    ) -> None:
        self.reason_to_leave = pb.FAILURE_CODE_DRAINED
        self._on_leave = on_leave
        self.id = job.job_id
        self._worker = worker
        self._sink = sink
        self._outbox = outbox
        self._open = {choice.index for choice in job.log.choices}
        self._is_pooling = job.log.params.HasField("pooling")
        self._on_start = on_start
        self._has_ended = False
        self._wakes = asyncio.Event()
        self._error: Exception | None = None

    @property
    def is_streaming(self) -> bool:
        return not (self._on_start or self._has_ended)

    async def wait(self) -> bool:
        """Returns true at the job's end, and false if it is woken before. Raises the job's failure."""
        await self._wakes.wait()
        if self._error:
            raise self._error
        return self._has_ended

    def wake(self) -> None:
        self._wakes.set()

    def take(self, output: pb.Output) -> None:
        tokens = output.token_ids[:]  # a list, which is far quicker to read than the message's field
        if not tokens and output.HasField("failure"):
            self.fail(output.failure.code, output.failure.message)
        elif not (tokens or self._is_pooled(output)) or output.finish_reason not in FINISH_REASONS:
            self.fail(pb.FAILURE_CODE_BAD_REPLY, "Generate's output has no token_ids, or an unknown finish_reason")
        elif output.choice in self._open:  # a stopped choice may have tokens on their way
            try:
                if self._on_start:
                    self._on_start(self)
                    self._on_start = None
                ended = self._sink(output, tokens)
            except Exception as error:  # it must end this request alone, not the call that carries the others
                self._finish(error)
                return
            if ended:
                self._close_choice(output)

    def ask_to_leave(self, worker: WorkerView, reason: pb.FailureCode.ValueType) -> None:
        if self._on_leave and not self._has_ended:
            self.reason_to_leave = reason
            self._on_leave(self, worker)

    def fail(self, code: pb.FailureCode.ValueType, message: str) -> None:
        self._finish(WorkerFailure(self._worker, code, message))

    def close(self) -> None:
        """Stops whatever still runs. Later outputs are dropped."""
        if self._open:
            self._open = set()
            self._outbox.stop(Stop(job_id=self.id))

    def _is_pooled(self, output: pb.Output) -> bool:
        return self._is_pooling and output.HasField("pooled")

    def _close_choice(self, output: pb.Output) -> None:
        self._open.remove(output.choice)
        if not output.finish_reason:
            self._outbox.stop(Stop(job_id=self.id, choice=output.choice))
        if not self._open:
            self._finish(None)

    def _finish(self, error: Exception | None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self.close()
            self.wake()
