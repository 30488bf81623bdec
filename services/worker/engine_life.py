"""Starts a worker's engine, watches it, puts it to sleep, and starts it again when the worker wakes."""

import asyncio
import logging
import time
from collections.abc import Callable

from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.v1 import types_pb2 as pb
from baton.v1.group_pb2 import INTENT_SLEEP, INTENT_WAKE
from baton.worker.engine import Engine
from baton.worker.host import EngineFailed, EngineHost
from baton.worker.watchdog import TICK_SECONDS, Watchdog

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 3600
_PROGRESS_SECONDS = 10


class EngineLife:
    def __init__(self, host: EngineHost, settings: WorkerSettings, new_engine: Callable[[], Engine]) -> None:
        self._host = host
        self._settings = settings
        self._new_engine = new_engine

    async def run(self) -> None:
        """Never returns. Raises StartError or EngineFailed."""
        host = self._host
        while True:
            engine = self._new_engine()
            try:
                await self._load(engine)
                await self._serve_until_idle(engine)
                if not host.draining.is_set():
                    logger.info("%s, so going to sleep", "Making room" if host.room.must_leave else "Idle")
                host.enter("sleeping")
            except StartError as error:
                host.failed_start = time.monotonic(), str(error)
                raise
            except EngineFailed as error:
                host.enter("dead")
                for job_id in list(host.jobs.active):
                    host.jobs.fail(job_id, pb.FAILURE_CODE_ENGINE_CRASHED, str(error))
                raise
            finally:
                await engine.stop()
                host.room.give_back()
            await host.is_wanted.wait()
            host.is_wanted.clear()
            logger.info("Waking")
            host.enter("loading")
            await host.other_ranks.tell(INTENT_WAKE)

    async def _load(self, engine: Engine) -> None:
        host = self._host
        host.load_began = time.monotonic()
        telling = asyncio.create_task(self._tell_progress())
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                host.loading_phase = "waiting for room"
                await host.room.take()
                await engine.start()
                while (event := await engine.receive()) and event.phase:
                    host.loading_phase = event.phase
        except TimeoutError:
            raise StartError(f"the engine did not load in {_LOAD_SECONDS} s, and was {host.loading_phase}") from None
        finally:
            telling.cancel()
        if event is None:
            raise StartError("the engine died while loading; if it was killed, memory may be too small")
        if event.start_error:
            raise StartError(event.start_error)
        has_woken, host.info, host.loading_phase = host.info is not None, event.info, ""
        host.other_ranks.meet(event.info.lock_step_id, event.other_ranks)
        host.enter("ready", engine)
        host.last_busy = time.monotonic()
        host.room.note_loaded(host.last_busy, is_awaited=has_woken)
        host.apply(event)
        logger.info("Ready in %.1f s", time.monotonic() - host.load_began)

    async def _tell_progress(self) -> None:
        host = self._host
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            logger.info("Starting for %.0f s: %s", host.loading_seconds, host.loading_phase)
            await host.other_ranks.tell(INTENT_WAKE)  # one that has missed the first call would sleep on

    async def _serve_until_idle(self, engine: Engine) -> None:
        host = self._host
        watchdog = host.watchdog = Watchdog(self._settings, engine.has_compiled)
        reading = asyncio.create_task(self._read(engine, watchdog))
        try:
            while not (await asyncio.wait([reading], timeout=TICK_SECONDS))[0]:
                await self._check_progress(watchdog)
                host.room.note_use(host.last_busy if host.is_idle else None)
                if host.room.must_leave or await self._has_been_idle_long():
                    host.sleep()
                if self._wind_down() and not await host.other_ranks.need_engines(INTENT_SLEEP):
                    return
            reading.result()
            if host.state == "ready" or not host.other_ranks:
                raise EngineFailed("the engine process died")
            for job_id in list(host.jobs.active):  # another rank was the first to stop, which ends every engine
                host.jobs.fail(job_id, pb.FAILURE_CODE_DRAINED, "its group has stopped")
        finally:
            reading.cancel()

    async def _has_been_idle_long(self) -> bool:
        host, seconds = self._host, self._settings.sleep_idle_seconds
        return bool(seconds and host.idle_seconds > seconds and await host.other_ranks.have_been_idle(seconds))

    def _wind_down(self) -> bool:
        """Returns whether it is about to sleep, and has no job left. Long streams go on when it wakes again."""
        host = self._host
        if not host.leaving_since:
            return False
        is_late = time.monotonic() - host.leaving_since > self._settings.drain_seconds
        for job_id, job in list(host.jobs.active.items()):
            # A job that has no token yet would lose its work, and might do so in every turn.
            if (is_late or job.is_flex) and not job.is_starting:
                host.give_up(job_id, pb.FAILURE_CODE_DRAINED, "the model's turn is over")
        return host.is_idle

    async def _check_progress(self, watchdog: Watchdog) -> None:
        host = self._host
        active = host.jobs.active
        if host.has_left_slow_work:
            host.has_left_slow_work = False
            watchdog.expect_slow_work()
        why = watchdog.why_hung(host.awaits_slow_work)
        if why and not (await host.other_ranks.have_slow_work() and watchdog.wait_longer()):
            raise EngineFailed(why)
        for job_id in watchdog.stalled_jobs(active, has_peers=bool(host.info and host.info.lock_step_id)):
            why = f"the job made no progress for {active[job_id].stalled_seconds:.0f} s"
            host.give_up(job_id, pb.FAILURE_CODE_STALLED, why)

    async def _read(self, engine: Engine, watchdog: Watchdog) -> None:
        while event := await engine.receive():
            watchdog.heard()
            self._host.apply(event)
