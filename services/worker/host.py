"""A worker's engine as its services see it: its state, the jobs and calls that go to it, and what it reports."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

from baton.common.job_status import JobStatus
from baton.common.settings import WorkerSettings
from baton.common.tls import Certificates
from baton.common.tracing import Tracer
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import Call, CallResult, EngineCommand, EngineEvent, Submit
from baton.v1.generation_pb2 import Stop
from baton.worker.engine import Engine
from baton.worker.jobs import ActiveJob, JobTable
from baton.worker.kv.cache_mirror import CacheMirror
from baton.worker.metrics import WorkerMetrics
from baton.worker.other_ranks import OtherRanks
from baton.worker.room import RoomClaim
from baton.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

_MAX_JOBS = 16_384


class EngineFailed(Exception):
    pass


class EngineHost:
    """`EngineLife` starts and stops the engine."""

    def __init__(self, settings: WorkerSettings, metrics: WorkerMetrics, tracer: Tracer) -> None:
        self.jobs = JobTable(metrics, tracer)
        self.cache, self.tiers = CacheMirror(), CacheMirror()
        self.info: pb.EngineInfo | None = None
        self.stats = pb.EngineStats()
        self.cost = pb.Cost()
        self.held: set[str] = set()  # the ids of the jobs whose blocks the engine has pinned
        self.listeners: set[asyncio.Event] = set()  # set whenever a router should hear news
        self.draining = asyncio.Event()
        self.is_accepted = False  # by a router
        self.is_finishing = False  # it drains, but takes jobs, as another version is taking over
        self.other_ranks = OtherRanks(settings.worker_token, Certificates.of_cluster(settings.cluster_tls))
        self.loading_phase = ""
        self.failed_start: tuple[float, str] | None = None  # when, and why
        self.load_began = 0.0
        self.has_left_slow_work = False  # whether a client has left slow work since the watchdog last looked
        self.watchdog: Watchdog | None = None
        self.room = RoomClaim(settings)
        self.leaving_since: float | None = None  # while it finishes its jobs, before it sleeps
        self.is_wanted = asyncio.Event()
        self.last_busy = 0.0
        self._phase = "loading"
        self._metrics = metrics
        self._engine: Engine | None = None
        self._calls: dict[int, asyncio.Future[CallResult]] = {}
        self._call_ids = itertools.count()
        self._slow_calls = 0

    @property
    def state(self) -> str:
        if self.draining.is_set() and self._phase != "dead":
            return "draining"
        return "sleeping" if self.leaving_since else self._phase

    @property
    def loading_seconds(self) -> float:
        return time.monotonic() - self.load_began if self.loading_phase else 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.jobs.active or self.held or self._slow_calls)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.last_busy if self.is_idle else 0.0

    @property
    def awaits_slow_work(self) -> bool:
        return bool(self._slow_calls) or any(job.is_starting_slowly for job in self.jobs.active.values())

    def accept(self, job: pb.Job, phase: str, on_output: Callable[[pb.Output], None]) -> ActiveJob | None:
        """Registers the job, before its `submit`. A job that is refused gets its failure as an output."""
        code, why = pb.FAILURE_CODE_REFUSED, None
        if self.state != "ready" and not (self.is_finishing and self._engine):
            code, why = pb.FAILURE_CODE_DRAINED if self.state == "draining" else code, f"the worker is {self.state}"
        elif len(self.jobs.active) >= _MAX_JOBS or job.job_id in self.jobs.active:
            why = "the worker is full, or has this job already"
        elif not (job.log.prompt_token_ids and job.log.choices):
            code, why = pb.FAILURE_CODE_INVALID, "the token log has no prompt or no choice"
        if why:
            on_output(pb.Output(job_id=job.job_id, failure=pb.Failure(code=code, message=why)))
            return None
        self.last_busy = time.monotonic()
        self.room.note_job(self.last_busy)
        self._announce()
        return self.jobs.add(job, phase, on_output)

    def submit(self, submit: Submit) -> None:
        submit.sent_at = time.monotonic()
        self.send(EngineCommand(submit=submit))

    def stop(self, stop: Stop) -> None:
        if (job := self.jobs.active.get(stop.job_id)) and job.is_starting_slowly:
            self.has_left_slow_work = True
        if stop.HasField("choice"):
            self.jobs.close_choice(stop.job_id, stop.choice)
        else:
            self.jobs.end(stop.job_id, JobStatus.CANCELLED)
        self.send(EngineCommand(stop=stop))

    def give_up(self, job_id: str, code: pb.FailureCode.ValueType, why: str) -> None:
        self.send(EngineCommand(stop=Stop(job_id=job_id)))
        self.jobs.fail(job_id, code, why)

    def send(self, command: EngineCommand) -> None:
        if self._engine:
            self._engine.send(command)

    async def call(self, call: Call, seconds: float) -> CallResult:
        """Runs between two steps. The result's `error` also tells of an engine that is away or too slow."""
        if self._engine is None:
            return CallResult(error=f"the worker is {self.state}")
        call.call_id = next(self._call_ids)
        answer = self._calls[call.call_id] = asyncio.Future[CallResult]()
        slow = call.HasField("load_adapter")
        self._slow_calls += slow
        try:
            self.send(EngineCommand(call=call))
            return await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            return CallResult(error=f"the engine did not answer in {seconds:g} s")
        finally:
            self._slow_calls -= slow
            self.has_left_slow_work |= slow and answer.cancelled()
            del self._calls[call.call_id]

    def has_slow_work(self) -> bool:
        return bool(self.watchdog and self.watchdog.has_excuse())

    def sleep(self) -> None:
        """Takes no more jobs, and sleeps once it has none left."""
        if self._phase == "ready" and not self.leaving_since:
            self.leaving_since = time.monotonic()
            self._announce()

    def wake(self) -> None:
        if self.state == "sleeping":
            self.is_wanted.set()

    def drain(self) -> None:
        self.draining.set()
        self.last_busy = time.monotonic()
        self._announce()

    def finish(self) -> None:
        if self.draining.is_set() and self._engine and not self.is_finishing:
            logger.info("Another version is taking over, so finishing this version's requests")
            self.is_finishing = True
            self.drain()

    def apply(self, event: EngineEvent) -> None:
        active, was_busy = self.jobs.active, not self.is_idle
        if was_busy:
            self.last_busy = time.monotonic()
        if was_busy or event.HasField("tier_events") or event.stats != self.stats:
            self._announce()
        self.stats = event.stats
        if event.HasField("cost"):
            self.cost = event.cost
        if event.HasField("cache_events"):
            self.cache.apply(event.cache_events)
        if event.HasField("tier_events"):
            self.tiers.apply(event.tier_events)
        for job_id, handle in event.held.items():
            self.held.add(job_id)
            if job_id in active:
                active[job_id].handle = handle
        self.held.difference_update(event.freed)
        for job_id, tokens in event.prefilled.items():
            if job_id in active:
                active[job_id].note_prefilled(tokens)
        for output in event.outputs:
            if output.HasField("usage") and self.info:
                self._metrics.count_usage(output.usage, self.info.kv_bytes_per_token)
            self.jobs.deliver(output)
        for result in event.results:
            if (answer := self._calls.get(result.call_id)) and not answer.done():
                answer.set_result(result)

    def enter(self, phase: str, engine: Engine | None = None) -> None:
        self._phase, self.leaving_since = phase, None
        self._engine = engine
        self.stats = pb.EngineStats()
        self.held.clear()
        for mirror in (self.cache, self.tiers):
            mirror.apply(pb.CacheEvents(cleared=True))
        self._announce()

    def _announce(self) -> None:
        for listener in self.listeners:
            listener.set()
