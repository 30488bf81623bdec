"""Owns a worker's engine: starts it, feeds it, watches it, and puts it to sleep."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

from baton.common.errors import StartError
from baton.common.job_status import JobStatus
from baton.common.settings import WorkerSettings
from baton.common.tls import Certificates
from baton.common.tracing import Tracer
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import Call, CallResult, EngineCommand, EngineEvent, Submit
from baton.v1.generation_pb2 import Stop
from baton.v1.group_pb2 import INTENT_SLEEP, INTENT_WAKE
from baton.worker.engine import Engine
from baton.worker.jobs import ActiveJob, JobTable
from baton.worker.kv.cache_mirror import CacheMirror
from baton.worker.metrics import WorkerMetrics
from baton.worker.other_ranks import OtherRanks
from baton.worker.room import RoomClaim
from baton.worker.watchdog import TICK_SECONDS, Watchdog

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 3600
_PROGRESS_SECONDS = 10
_MAX_JOBS = 16_384


class EngineFailed(Exception):
    pass


class EngineHost:
    def __init__(
        self, settings: WorkerSettings, new_engine: Callable[[], Engine], metrics: WorkerMetrics, tracer: Tracer
    ) -> None:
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
        self._load_began = 0.0
        self._has_left_slow_work = False  # whether a client has left slow work since the watchdog last looked
        self._settings = settings
        self._new_engine = new_engine
        self._metrics = metrics
        self._engine: Engine | None = None
        self._watchdog: Watchdog | None = None
        self._room = RoomClaim(settings)
        self._phase = "loading"
        self._leaving_since: float | None = None  # while it finishes its jobs, before it sleeps
        self._wanted = asyncio.Event()
        self._calls: dict[int, asyncio.Future[CallResult]] = {}
        self._call_ids = itertools.count()
        self._slow_calls = 0
        self._last_busy = 0.0

    @property
    def state(self) -> str:
        if self.draining.is_set() and self._phase != "dead":
            return "draining"
        return "sleeping" if self._leaving_since else self._phase

    @property
    def loading_seconds(self) -> float:
        return time.monotonic() - self._load_began if self.loading_phase else 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.jobs.active or self.held or self._slow_calls)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_busy if self.is_idle else 0.0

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
        self._last_busy = time.monotonic()
        self._room.note_job(self._last_busy)
        self._announce()
        return self.jobs.add(job, phase, on_output)

    def submit(self, submit: Submit) -> None:
        submit.sent_at = time.monotonic()
        self.send(EngineCommand(submit=submit))

    def stop(self, stop: Stop) -> None:
        if (job := self.jobs.active.get(stop.job_id)) and job.is_starting_slowly:
            self._has_left_slow_work = True
        if stop.HasField("choice"):
            self.jobs.close_choice(stop.job_id, stop.choice)
        else:
            self.jobs.end(stop.job_id, JobStatus.CANCELLED)
        self.send(EngineCommand(stop=stop))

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
            self._has_left_slow_work |= slow and answer.cancelled()
            del self._calls[call.call_id]

    def has_slow_work(self) -> bool:
        return bool(self._watchdog and self._watchdog.has_excuse())

    def sleep(self) -> None:
        """Takes no more jobs, and sleeps once it has none left."""
        if self._phase == "ready" and not self._leaving_since:
            self._leaving_since = time.monotonic()
            self._announce()

    def wake(self) -> None:
        if self.state == "sleeping":
            self._wanted.set()

    def drain(self) -> None:
        self.draining.set()
        self._last_busy = time.monotonic()
        self._announce()

    def finish(self) -> None:
        if self.draining.is_set() and self._engine and not self.is_finishing:
            logger.info("Another version is taking over, so finishing this version's requests")
            self.is_finishing = True
            self.drain()

    async def run(self) -> None:
        """Never returns. Raises StartError or EngineFailed."""
        while True:
            engine = self._new_engine()
            try:
                await self._load(engine)
                await self._serve_until_idle(engine)
                if not self.draining.is_set():
                    logger.info("%s, so going to sleep", "Making room" if self._room.must_leave else "Idle")
                self._enter("sleeping")
            except StartError as error:
                self.failed_start = time.monotonic(), str(error)
                raise
            except EngineFailed as error:
                self._enter("dead")
                for job_id in list(self.jobs.active):
                    self.jobs.fail(job_id, pb.FAILURE_CODE_ENGINE_CRASHED, str(error))
                raise
            finally:
                await engine.stop()
                self._room.give_back()
            await self._wanted.wait()
            self._wanted.clear()
            logger.info("Waking")
            self._enter("loading")
            await self.other_ranks.tell(INTENT_WAKE)

    async def _load(self, engine: Engine) -> None:
        self._load_began = time.monotonic()
        telling = asyncio.create_task(self._tell_progress())
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                self.loading_phase = "waiting for room"
                await self._room.take()
                await engine.start()
                while (event := await engine.receive()) and event.phase:
                    self.loading_phase = event.phase
        except TimeoutError:
            raise StartError(f"the engine did not load in {_LOAD_SECONDS} s, and was {self.loading_phase}") from None
        finally:
            telling.cancel()
        if event is None:
            raise StartError("the engine died while loading; if it was killed, memory may be too small")
        if event.start_error:
            raise StartError(event.start_error)
        has_woken, self.info, self.loading_phase = self.info is not None, event.info, ""
        self.other_ranks.meet(event.info.lock_step_id, event.other_ranks)
        self._enter("ready")
        self._engine = engine
        self._last_busy = time.monotonic()
        self._room.note_loaded(self._last_busy, is_awaited=has_woken)
        self._apply(event)
        logger.info("Ready in %.1f s", time.monotonic() - self._load_began)

    async def _tell_progress(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            logger.info("Starting for %.0f s: %s", self.loading_seconds, self.loading_phase)
            await self.other_ranks.tell(INTENT_WAKE)  # one that has missed the first call would sleep on

    async def _serve_until_idle(self, engine: Engine) -> None:
        watchdog = self._watchdog = Watchdog(self._settings, engine.has_compiled)
        reading = asyncio.create_task(self._read(engine, watchdog))
        try:
            while not (await asyncio.wait([reading], timeout=TICK_SECONDS))[0]:
                await self._check_progress(watchdog)
                self._room.note_use(self._last_busy if self.is_idle else None)
                if self._room.must_leave or await self._has_been_idle_long():
                    self.sleep()
                if self._wind_down() and not await self.other_ranks.need_engines(INTENT_SLEEP):
                    return
            reading.result()
            if self.state == "ready" or not self.other_ranks:
                raise EngineFailed("the engine process died")
            for job_id in list(self.jobs.active):  # another rank was the first to stop, which ends every engine
                self.jobs.fail(job_id, pb.FAILURE_CODE_DRAINED, "its group has stopped")
        finally:
            reading.cancel()

    async def _has_been_idle_long(self) -> bool:
        seconds = self._settings.sleep_idle_seconds
        return bool(seconds and self.idle_seconds > seconds and await self.other_ranks.have_been_idle(seconds))

    def _wind_down(self) -> bool:
        """Returns whether it is about to sleep, and has no job left. Long streams go on when it wakes again."""
        if not self._leaving_since:
            return False
        is_late = time.monotonic() - self._leaving_since > self._settings.drain_seconds
        for job_id, job in list(self.jobs.active.items()):
            # A job that has no token yet would lose its work, and might do so in every turn.
            if (is_late or job.is_flex) and not job.is_starting:
                self.send(EngineCommand(stop=Stop(job_id=job_id)))
                self.jobs.fail(job_id, pb.FAILURE_CODE_DRAINED, "the model's turn is over")
        return self.is_idle

    async def _check_progress(self, watchdog: Watchdog) -> None:
        active = self.jobs.active
        if self._has_left_slow_work:
            self._has_left_slow_work = False
            watchdog.expect_slow_work()
        why = watchdog.why_hung(bool(self._slow_calls) or any(job.is_starting_slowly for job in active.values()))
        if why and not (await self.other_ranks.have_slow_work() and watchdog.wait_longer()):
            raise EngineFailed(why)
        for job_id in watchdog.stalled_jobs(active, has_peers=bool(self.info and self.info.lock_step_id)):
            why = f"the job made no progress for {active[job_id].stalled_seconds:.0f} s"
            self.send(EngineCommand(stop=Stop(job_id=job_id)))
            self.jobs.fail(job_id, pb.FAILURE_CODE_STALLED, why)

    async def _read(self, engine: Engine, watchdog: Watchdog) -> None:
        while event := await engine.receive():
            watchdog.heard()
            self._apply(event)

    def _apply(self, event: EngineEvent) -> None:
        active, was_busy = self.jobs.active, not self.is_idle
        if was_busy:
            self._last_busy = time.monotonic()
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

    def _enter(self, phase: str) -> None:
        self._phase, self._leaving_since = phase, None
        self._engine = None
        self.stats = pb.EngineStats()
        self.held.clear()
        for mirror in (self.cache, self.tiers):
            mirror.apply(pb.CacheEvents(cleared=True))
        self._announce()

    def _announce(self) -> None:
        for listener in self.listeners:
            listener.set()
