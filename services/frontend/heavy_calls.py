"""Runs vLLM's handler for a heavy call on a background event loop, so that the main loop goes on carrying streams."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import selectors
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.common.errors import RequestError
from baton.frontend.interface import Decoded, Prompt, Request, current_request

T = TypeVar("T")

# Each loop competes with the main loop for the GIL, so more of them would slow the streams.
_BACKGROUND_LOOPS = 2
_MOST_UNCOLLECTED = 2_000_000


async def _run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> T:
    async def run() -> T:
        return await work()

    if loop is asyncio.get_running_loop():
        return await work()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))


class _CollectsWhenIdle(selectors.DefaultSelector):
    """Turns garbage collection off while a background loop is busy, since walking a large reply stops every thread."""

    _busy: ClassVar[set[object]] = set()
    _lock = threading.Lock()

    def select(self, timeout: float | None = None) -> Any:
        with self._lock:
            self._busy.discard(self)
            if not self._busy:
                gc.enable()
        if gc.get_count()[0] > _MOST_UNCOLLECTED:  # the loops are never idle together
            gc.collect()
        events = super().select(timeout)
        with self._lock:
            self._busy.add(self)
            gc.disable()
        return events


@functools.cache
def _background_loops() -> list[asyncio.AbstractEventLoop]:
    loops: list[asyncio.AbstractEventLoop] = []
    for _ in range(_BACKGROUND_LOOPS):
        loops.append(asyncio.SelectorEventLoop(_CollectsWhenIdle()))
        threading.Thread(target=loops[-1].run_forever, name="heavy-calls", daemon=True).start()
    return loops


async def first_free_loop() -> asyncio.AbstractEventLoop:
    first: Future[asyncio.AbstractEventLoop] = Future()

    def offer(loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(Exception):  # another loop was quicker, or the client has left
            first.set_result(loop)

    for loop in _background_loops():
        loop.call_soon_threadsafe(offer, loop)
    return await asyncio.wrap_future(first)


def in_background(app: ASGIApp) -> ASGIApp:
    """Runs `app` on a background loop. Its routes must neither read a body nor stream."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        reply: asyncio.Queue[Message] = asyncio.Queue()
        await _run_on(await first_free_loop(), lambda: app(scope, asyncio.Future, reply.put))
        while not reply.empty():
            await send(reply.get_nowait())

    return serve


class HeavyCall:
    """Stands in for the request on a background loop. The real one is only touched on the main loop."""

    def __init__(self, request: Request, loop: asyncio.AbstractEventLoop) -> None:
        self.cache = request.cache
        self.budget = request.budget
        self.mix = request.mix
        self.block_size = request.block_size
        self.first_called = request.first_called
        self.will_store = request.will_store
        self.random_bits = request.random_bits
        self.tokenizing = asyncio.Lock()
        self._request = request
        self._main = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._background = loop
        self._has_started = self._has_heavy_outputs = False

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def as_this_call() -> T:
            current_request.set(self)
            return await work()

        return await _run_on(self._background, as_this_call)

    async def stream(self, chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """Moves a stream back to the main loop once its heavy work is done, so that no heavy call can pause it."""
        while self._has_heavy_outputs or not self._has_started:
            if (chunk := await self.run(lambda: anext(chunks, None))) is None:
                return
            yield chunk
        async for chunk in chunks:
            yield chunk

    def start(self, prompt: Prompt) -> AsyncGenerator[Decoded, None]:
        if self.block_size:
            prompt.block_hashes(self.block_size)  # computed here, and cached for the main loop
        self._has_started = True
        self._has_heavy_outputs |= prompt.has_heavy_outputs
        started: list[AsyncGenerator[Decoded, None]] = []

        def start() -> None:
            with contextlib.suppress(RequestError):  # the call has ended, and its handler is being cancelled
                started.append(self._request.start(prompt))

        async def next_output() -> Decoded | None:
            return await anext(started[0], None) if started else await asyncio.Future()

        async def outputs() -> AsyncGenerator[Decoded, None]:
            while output := await _run_on(self._main, next_output):
                yield output

        self._main.call_soon_threadsafe(start, context=self._context)
        return outputs()

    def end(self, error: RequestError) -> None:
        self._main.call_soon_threadsafe(self._request.end, error)

    async def load_response(self, response_id: str) -> bytes | None:
        return await _run_on(self._main, lambda: self._request.load_response(response_id))

    async def save_response(self, response_id: str, response: bytes) -> None:
        await _run_on(self._main, lambda: self._request.save_response(response_id, response))
