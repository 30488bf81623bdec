"""One job on a Generate call, and the batching of a call's commands."""

import asyncio
from collections.abc import AsyncIterator, Callable

from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.verify import FINISH_REASONS
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import GenerateRequest, Start, Stop

# Takes an output, and returns whether its choice has ended, by the engine's word or by a stop string.
Sink = Callable[[pb.Output], bool]
Hook = Callable[["Job"], None]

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
    `on_leave` runs once, when the worker wants the job to go elsewhere.
    """

    def __init__(
        self, job: pb.Job, worker: str, outbox: Outbox, sink: Sink, on_start: Hook | None, on_leave: Hook | None
    ) -> None:
        self._on_leave = on_leave
        self._job_id = job.job_id
        self._worker = worker
        self._sink = sink
        self._outbox = outbox
        self._open = {choice.index for choice in job.log.choices}
        self._on_start = on_start
        self._ended = asyncio.Event()
        self._error: Exception | None = None

    async def end(self) -> None:
        await self._ended.wait()
        if self._error:
            raise self._error

    def take(self, output: pb.Output) -> None:
        if output.HasField("failure"):
            self.fail(output.failure.code, output.failure.message)
        elif not output.token_ids or output.finish_reason not in FINISH_REASONS:
            self.fail(pb.FAILURE_CODE_BAD_REPLY, "Generate's output has no token_ids, or an unknown finish_reason")
        elif output.choice in self._open:  # a stopped choice may have tokens on their way
            try:
                if self._on_start:
                    self._on_start(self)
                    self._on_start = None
                ended = self._sink(output)
            except Exception as error:  # it must end this request alone, not the call that carries the others
                self._finish(error)
                return
            if ended:
                self._close_choice(output)

    def ask_to_leave(self) -> None:
        on_leave, self._on_leave = self._on_leave, None
        if on_leave:
            on_leave(self)

    def fail(self, code: pb.FailureCode.ValueType, message: str) -> None:
        self._finish(WorkerFailure(self._worker, code, message))

    def close(self) -> None:
        """Stops whatever still runs. Later outputs are dropped."""
        if self._open:
            self._open = set()
            self._outbox.stop(Stop(job_id=self._job_id))

    def _close_choice(self, output: pb.Output) -> None:
        self._open.remove(output.choice)
        if not output.finish_reason:
            self._outbox.stop(Stop(job_id=self._job_id, choice=output.choice))
        if not self._open:
            self._finish(None)

    def _finish(self, error: Exception | None) -> None:
        if not self._ended.is_set():
            self._error = error
            self.close()
            self._ended.set()
