"""Threads on which vLLM's handlers do a heavy call's work, so that the loop that carries the streams goes on."""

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

# Each takes turns with the main loop at Python's lock, so more of them would slow the streams.
_LANES = 2
_MOST_UNCOLLECTED = 2_000_000


async def _run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> T:
    async def run() -> T:
        return await work()

    if loop is asyncio.get_running_loop():
        return await work()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))


class _CollectsWhenIdle(selectors.DefaultSelector):
    """A large reply is a million objects that die together. Looking for cycles among them would stop every thread."""

    _busy: ClassVar[set[object]] = set()
    _lock = threading.Lock()

    def select(self, timeout: float | None = None) -> Any:
        with self._lock:
            self._busy.discard(self)
            if not self._busy:
                gc.enable()
        if gc.get_count()[0] > _MOST_UNCOLLECTED:  # the lanes are never idle together
            gc.collect()
        events = super().select(timeout)
        with self._lock:
            self._busy.add(self)
            gc.disable()
        return events


class Lanes:
    def __init__(self) -> None:
        self._loops = [asyncio.SelectorEventLoop(_CollectsWhenIdle()) for _ in range(_LANES)]
        for loop in self._loops:
            threading.Thread(target=loop.run_forever, name="lane", daemon=True).start()

    async def take(self) -> "HeavyCall":
        return HeavyCall(current_request.get(), await self.first_free())

    async def first_free(self) -> asyncio.AbstractEventLoop:
        first: Future[asyncio.AbstractEventLoop] = Future()

        def offer(loop: asyncio.AbstractEventLoop) -> None:
            with contextlib.suppress(Exception):  # another lane was quicker, or the client has left
                first.set_result(loop)

        for loop in self._loops:
            loop.call_soon_threadsafe(offer, loop)
        return await asyncio.wrap_future(first)


@functools.cache
def lanes() -> Lanes:
    """Every model has the same ones."""
    return Lanes()


def on_a_lane(app: ASGIApp) -> ASGIApp:
    """For a route that reads no body and does not stream, but whose reply may be large."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        reply: asyncio.Queue[Message] = asyncio.Queue()
        lane, request = await lanes().first_free(), current_request.get(None)
        run = HeavyCall(request, lane).run if request else functools.partial(_run_on, lane)
        await run(lambda: app(scope, asyncio.Future, reply.put))
        while not reply.empty():
            await send(reply.get_nowait())

    return serve


class HeavyCall:
    """The call's request as a handler on a lane sees it. The real one is only touched on the main loop."""

    def __init__(self, request: Request, lane: asyncio.AbstractEventLoop) -> None:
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
        self._lane = lane
        self._has_started = self._has_heavy_outputs = False

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def as_this_call() -> T:
            current_request.set(self)
            return await work()

        return await _run_on(self._lane, as_this_call)

    async def stream(self, chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """A stream comes back to the main loop once nothing heavy is left of it, so no other call can pause it."""
        while self._has_heavy_outputs or not self._has_started:
            if (chunk := await self.run(lambda: anext(chunks, None))) is None:
                return
            yield chunk
        async for chunk in chunks:
            yield chunk

    def start(self, prompt: Prompt) -> AsyncGenerator[Decoded, None]:
        if self.block_size:
            prompt.block_hashes(self.block_size)  # they are kept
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
