"""Owners for background tasks."""

import asyncio
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from baton.common.errors import StartError, one_line

logger = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_RESTART_SECONDS = 0.1
_LONGEST_RESTART_SECONDS = 5.0


class Tasks:
    """Keeps its tasks alive, logs the ones that fail, and cancels the rest on `close`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def supervise(self, life: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Task[Any]:
        """Runs a loop that the service cannot do without, and starts it again after any error."""

        async def keep_alive() -> None:
            delay = _FIRST_RESTART_SECONDS
            while True:
                began = time.monotonic()
                try:
                    await life()
                    return
                except Exception as error:
                    logger.error("A background task failed, and starts again", exc_info=error)
                is_steady = time.monotonic() - began > _LONGEST_RESTART_SECONDS
                delay = _FIRST_RESTART_SECONDS if is_steady else min(2 * delay, _LONGEST_RESTART_SECONDS)
                await asyncio.sleep(delay)

        return self.spawn(keep_alive())

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=10)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A background task failed", exc_info=task.exception())


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, so it is for rare waits such as a drain."""
    for _ in range(int(seconds / 0.05)):
        if condition():
            return True
        await asyncio.sleep(0.05)
    return condition()


async def in_daemon_thread(load: Callable[[], T]) -> T:
    """Runs a slow start in a thread that cannot delay an exit. Any failure becomes a StartError."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(load())
        except BaseException as error:
            logger.debug("A start failed", exc_info=True)
            future.set_exception(StartError(one_line(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def on_stop_signal(callback: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, callback)
