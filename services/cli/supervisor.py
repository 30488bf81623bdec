"""Runs child processes, restarts those that exit, and leaves none behind."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from baton.common.errors import StartError, one_line
from baton.common.processes import dies_with_parent, kill_group, lines_of
from baton.common.tasks import on_stop_signal, wait_at_most

logger = logging.getLogger(__name__)

SUPERVISED = "BATON_SUPERVISED"  # a variable that each child gets

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 30.0
_STABLE_SECONDS = 60.0
_LONGEST_LINE_BYTES = 1 << 20
_ERROR_PREFIX = b"baton: "


@dataclass(eq=False)
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    stop_order: int = 0  # lower stops first
    private_folder: Path | None = None  # it runs there, and makes files that only their owner can read
    is_quiet: bool = False  # only the last lines of its log are shown, and only if it fails
    process: asyncio.subprocess.Process | None = None
    last_exit: str | None = None  # why it last exited
    is_wanted: bool = True


class Supervisor:
    def __init__(
        self, drain_seconds: float, inherited: Sequence[int] = (), before_each_start: Callable[[], None] = lambda: None
    ) -> None:
        """`inherited` are file descriptors that every service gets."""
        self._before_each_start = before_each_start
        self._inherited = inherited
        self.stopping = asyncio.Event()
        self._drain_seconds = drain_seconds
        self._runners: dict[Service, asyncio.Task[None]] = {}
        self._began = time.monotonic()
        self._failure: StartError | None = None
        # Until this holds, an exit is a mistake in the set-up, which a restart would only repeat.
        self.has_started: Callable[[], bool] = lambda: time.monotonic() - self._began > _STABLE_SECONDS

    def add(self, service: Service) -> None:
        def stop_if_failed(runner: asyncio.Task[None]) -> None:
            if not runner.cancelled() and (error := runner.exception()):
                self._failure = StartError(f"cannot run {service.name}: {one_line(error)}")
                self.stopping.set()

        self._runners[service] = asyncio.create_task(self._keep_running(service))
        self._runners[service].add_done_callback(stop_if_failed)

    async def remove(self, service: Service) -> None:
        """Stops the service for good, and returns once it has drained."""
        service.is_wanted = False
        await self._stop(service)
        (runner := self._runners.pop(service)).cancel()
        await asyncio.wait([runner])

    async def run(self) -> None:
        """Returns after a stop signal. A second one cuts the drain short."""
        on_stop_signal(self._on_signal)
        try:
            await self.stopping.wait()
            for order in [] if self._failure else sorted({service.stop_order for service in self._runners}):
                await asyncio.gather(*(self._stop(each) for each in self._runners if each.stop_order == order))
        finally:
            for runner in (runners := list(self._runners.values())):
                runner.cancel()
            await asyncio.gather(*runners, return_exceptions=True)
        if self._failure:
            raise self._failure

    def _on_signal(self) -> None:
        if self.stopping.is_set():
            for service in self._runners:
                _signal(service, signal.SIGKILL)
        self.stopping.set()

    async def _keep_running(self, service: Service) -> None:
        delay = _FIRST_DELAY_SECONDS
        while service.is_wanted and not self.stopping.is_set():
            began = time.monotonic()
            status, error_line = await self._run_once(service)
            if self.stopping.is_set() or not service.is_wanted:
                return
            if status > 0 and not self.has_started():
                self._failure = StartError(error_line or f"{service.name} exited with status {status}")
                self.stopping.set()
                return
            if time.monotonic() - began > _STABLE_SECONDS:
                delay = _FIRST_DELAY_SECONDS
            why = service.last_exit = error_line or (f"signal {-status}" if status < 0 else f"status {status}")
            logger.warning("%s exited (%s); restarting it in %g s", service.name, why, delay)
            await wait_at_most(self.stopping, delay)
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)

    async def _run_once(self, service: Service) -> tuple[int, str]:
        """The exit status, and the service's one line on why it could not start."""
        self._before_each_start()
        process = service.process = await asyncio.create_subprocess_exec(
            *service.command,
            env={**os.environ, SUPERVISED: "1", **service.environment},
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            limit=_LONGEST_LINE_BYTES,
            start_new_session=True,  # Ctrl-C reaches only us, and we stop the services in order
            preexec_fn=dies_with_parent(),
            pass_fds=self._inherited,
            cwd=service.private_folder,
            umask=0o077 if service.private_folder else -1,
        )
        try:
            assert process.stderr
            error_line = await (_last_lines(service, process.stderr) if service.is_quiet else _relay(process.stderr))
            status = await process.wait()
            return status, error_line if status > 0 else ""
        finally:
            await kill_group(process)

    async def _stop(self, service: Service) -> None:
        _signal(service, signal.SIGTERM)
        if service.process:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(service.process.wait(), self._drain_seconds + 5)


async def _relay(log: asyncio.StreamReader) -> str:
    """Passes whole lines on, so that those of two services never mix. Returns the line with a start error instead."""
    error_line = ""
    async for line in lines_of(log):
        if line.startswith(_ERROR_PREFIX):
            error_line = line.removeprefix(_ERROR_PREFIX).decode(errors="replace").strip()
        else:
            with contextlib.suppress(OSError):
                os.write(2, line)
    return error_line


async def _last_lines(service: Service, log: asyncio.StreamReader) -> str:
    lines: deque[str] = deque(maxlen=2)
    async for line in lines_of(log):
        lines.extend(line.decode(errors="replace").strip().splitlines())
    return f"{service.name} failed in {service.private_folder}: {' '.join(lines)}"


def _signal(service: Service, number: int) -> None:
    if service.process and service.process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            service.process.send_signal(number)
