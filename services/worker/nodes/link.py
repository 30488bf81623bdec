"""One end of the call between a worker's first node and a headless one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

import grpc

from baton.common.tasks import wait_at_most

Said = TypeVar("Said")
Heard = TypeVar("Heard")

_BEATS_PER_HANG = 4
_LEAST_GAP_SECONDS = 0.05


class _Stream(Protocol):
    def read(self) -> Awaitable[Any]: ...

    def write(self, message: Any, /) -> Awaitable[None]: ...


class Link(Generic[Said, Heard]):
    """Silence is counted in heartbeats, so that a pause of this process is not blamed on the other node."""

    def __init__(self, say: Callable[[], Said], hear: Callable[[Heard], None], hang_seconds: float) -> None:
        self.has_news = asyncio.Event()  # set it to speak before the next heartbeat
        self._say = say
        self._hear = hear
        self._hang_seconds = hang_seconds
        self._silent_beats = 0

    async def run(self, stream: _Stream) -> str:
        """Returns what became of the other node."""
        halves = [asyncio.create_task(each) for each in (self._listen(stream), self._speak(stream))]
        try:
            while not (await asyncio.wait(halves, timeout=self._beat_seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
                self._silent_beats += 1
                if self._silent_beats > _BEATS_PER_HANG:
                    return f"has been silent for {self._hang_seconds:g} s"
            return "has gone"
        finally:
            for half in halves:
                half.cancel()

    @property
    def _beat_seconds(self) -> float:
        return self._hang_seconds / _BEATS_PER_HANG

    async def _listen(self, stream: _Stream) -> None:
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError):
            while (message := await stream.read()) is not grpc.aio.EOF:
                self._silent_beats = 0
                self._hear(message)

    async def _speak(self, stream: _Stream) -> None:
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                self.has_news.clear()
                await stream.write(self._say())
                await asyncio.sleep(_LEAST_GAP_SECONDS)
                await wait_at_most(self.has_news, self._beat_seconds)
