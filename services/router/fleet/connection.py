"""A router's connection to one worker: its reports, and the jobs on it."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from typing import Any, cast

import grpc

from baton.common.job_status import JobStatus
from baton.common.rpc import worker_channel, worker_metadata
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.tls import Certificates
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.job import GenerateCall, Job, Sink
from baton.router.fleet.load import WorkerLoad
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PinRequest, PinResponse, PrefillRequest, PrefillResponse, ReleaseHandleRequest
from baton.v1.context_pb2_grpc import ContextServiceStub
from baton.v1.generation_pb2 import Start
from baton.v1.generation_pb2_grpc import GenerationServiceStub
from baton.v1.worker_pb2 import WakeRequest, WatchRequest, WatchResponse
from baton.v1.worker_pb2_grpc import WorkerServiceStub

logger = logging.getLogger(__name__)

# Within --hang-seconds, the router checks this many times, and the worker sends this many reports.
_TICKS, _REPORTS = 10, 5
_RECONNECT_SECONDS = 0.2
_PREFILL_SECONDS = 3600
_RELEASE_SECONDS = 5
_MISTAKES = _NO_TOKEN, _NO_HANDSHAKE = "it refuses this router's --worker-token", "its --cluster-tls does not fit ours"
_TLS_FAILURE = re.compile(r"\b(?:SSL|TLS|TSI)|certificate|hostname verification", re.IGNORECASE)


class Connection:
    """Reconnects for as long as it runs. Losing the connection, or the reports, fails every job on it."""

    def __init__(
        self,
        address: str,
        slot: int,
        router_id: str,
        settings: RouterSettings,
        tls: Certificates | None,
        on_report: Callable[["Connection"], None],
    ) -> None:
        self.address = address
        self.report = WatchResponse(worker_id=address, state="dead")
        self.load = WorkerLoad(slot)
        self.lost_at = time.monotonic()
        self.metadata = worker_metadata(settings.worker_token)
        self._router_id = router_id
        self._hang_seconds = settings.hang_seconds
        self._on_report = on_report
        self._tls = tls
        self._open_channel()
        self._tasks = Tasks()
        self._generate = GenerateCall()
        self._calls: set[Any] = set()
        self._silent_ticks = 0
        self._last_problem = ""
        self._loss_code = pb.FAILURE_CODE_WORKER_LOST

    @property
    def id(self) -> str:
        return self.report.worker_id

    @property
    def state(self) -> str:
        return self.report.state

    @property
    def engine_name(self) -> str:
        """Names this run of what dies with the worker's engine: the engine, or all the ranks that step with it."""
        return self.report.info.lock_step_id or self.report.info.incarnation

    async def confirm_alive(self) -> None:
        await self._call(self.control, "Wake", WakeRequest(), self._hang_seconds, is_job=False)

    async def prefill(self, job: pb.Job, prefix: pb.DisaggregatedParams | None) -> PrefillResponse:
        request = PrefillRequest(job=job, prefix=prefix)
        return cast(PrefillResponse, await self._call(self._context_stub, "Prefill", request, _PREFILL_SECONDS))

    async def pin(self, job: pb.Job, running_job_id: str, seconds: float) -> PinResponse:
        request = PinRequest(job=job, running_job_id=running_job_id)
        return cast(PinResponse, await self._call(self._context_stub, "Pin", request, seconds))

    def release(self, job_id: str) -> None:
        """Frees what `prefill` or `pin` has pinned for that job, unless a reader has claimed it."""
        self._tasks.spawn(self._release(job_id))

    async def _call(self, stub: object, method: str, request: Any, seconds: float, *, is_job: bool = True) -> Any:
        """Makes a call that fails as soon as the worker is lost."""
        self.require_connection()
        call = getattr(stub, method)(request, timeout=seconds, metadata=self.metadata)
        self._calls.add(call)
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise WorkerFailure(self.id, self._loss_code, f"{method}: {error.code().name}", had_job=is_job) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise WorkerFailure(self.id, self._loss_code, self._last_problem, had_job=is_job) from None
        finally:
            self._calls.discard(call)

    def generate(self, start: Start, sink: Sink, on_first_output: Callable[[], None] | None = None) -> Job:
        self.require_connection()
        self._generate.start(start)
        return Job(start.job, self.id, self._generate, sink, on_first_output)

    def move_all_jobs(self) -> None:
        for job in self._generate.jobs.values():
            job.ask_to_move(pb.FAILURE_CODE_DRAINED)

    def move_newest_stream(self) -> None:
        """The newest stream is the one that vLLM would preempt."""
        streams = (job for job in reversed(self._generate.jobs.values()) if job.status is JobStatus.STREAMING)
        if job := next((each for each in streams if not each.is_flex), None):
            job.ask_to_move(pb.FAILURE_CODE_CROWDED)

    async def run(self) -> None:
        while True:
            try:
                self._lose(await self._stay_connected())
            except Exception:
                self._lose("the router failed to follow it")
                raise
            await asyncio.sleep(_RECONNECT_SECONDS)
            if self._tls and self._tls.current() != self._certificates:
                self._tasks.spawn(self._channel.close())
                self._open_channel()

    async def close(self) -> None:
        await self._tasks.close()
        await self._channel.close()

    def _open_channel(self) -> None:
        self._certificates = self._tls.current() if self._tls else None
        self._channel = worker_channel(self.address, self._tls)
        self.control = WorkerServiceStub(self._channel)
        self._context_stub = ContextServiceStub(self._channel)
        self._generation_stub = GenerationServiceStub(self._channel)

    async def _stay_connected(self) -> str:
        """Returns why the connection ended."""
        self._silent_ticks = 0
        request = WatchRequest(router_id=self._router_id, quiet_seconds=self._hang_seconds / _REPORTS)
        watch = self.control.Watch(request, metadata=self.metadata)
        generate = self._generation_stub.Generate(self._generate.batches(), metadata=self.metadata)
        readers = [asyncio.create_task(self._read_reports(watch)), asyncio.create_task(self._read_outputs(generate))]
        try:
            # Counted in ticks, so that a pause of this process is not blamed on the worker.
            while self._silent_ticks < _TICKS:
                tick = self._hang_seconds / _TICKS
                done, _ = await asyncio.wait(readers, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                if done:
                    error = None if (reader := done.pop()).cancelled() else reader.exception()
                    if isinstance(error, grpc.aio.AioRpcError) and error.code() == grpc.StatusCode.UNAUTHENTICATED:
                        return _NO_TOKEN
                    if isinstance(error, grpc.aio.AioRpcError) and _TLS_FAILURE.search(error.details() or ""):
                        return _NO_HANDSHAKE
                    return "the connection closed"
                self._silent_ticks += 1
            return f"it was silent for {self._hang_seconds:g} s"
        finally:
            watch.cancel()
            generate.cancel()
            self._generate.close()
            for reader in readers:
                reader.cancel()
                reader.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _read_reports(self, watch: Any) -> None:
        async for report in watch:
            self._silent_ticks, self._last_problem, self.report = 0, "", report
            self.lost_at = time.monotonic()
            self._loss_code = pb.FAILURE_CODE_DRAINED if report.state == "draining" else pb.FAILURE_CODE_WORKER_LOST
            self.load.update(report)
            self._on_report(self)

    async def _read_outputs(self, generate: Any) -> None:
        async for response in generate:
            for output in response.outputs:
                if job := self._generate.jobs.get(output.job_id):
                    job.take(output)

    def _lose(self, problem: str) -> None:
        if problem != self._last_problem and (self.state not in ("dead", "draining") or problem in _MISTAKES):
            logger.warning("Lost worker %s: %s", self.id, problem)
        jobs = list(self._generate.jobs.values())
        self._last_problem, self._generate = problem, GenerateCall()
        old = self.report
        self.report = WatchResponse(worker_id=old.worker_id, role=old.role, pid=old.pid, model=old.model, state="dead")
        self.report.group.CopyFrom(old.group)
        self.report.cache_events.cleared = self.report.tier_events.cleared = True
        self._on_report(self)
        for job in jobs:
            job.fail(self._loss_code, problem)
        for call in self._calls:
            call.cancel()

    def require_connection(self) -> None:
        if self.state == "dead":
            raise WorkerFailure(self.id, self._loss_code, self._last_problem or "its engine has failed", had_job=False)

    async def _release(self, job_id: str) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):  # the lease runs out anyway
            request = ReleaseHandleRequest(context_request_id=job_id)
            await self._context_stub.ReleaseHandle(request, timeout=_RELEASE_SECONDS, metadata=self.metadata)
