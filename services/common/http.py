"""An HTTP server whose owner, not uvicorn, answers signals."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.common.tasks import wait_at_most

IDLE_SECONDS = 75  # above the idle time of common clients and load balancers
# The key, in an ASGI scope, of a function that writes a chunk of a streamed reply. It returns False if it cannot now.
WRITE_NOW = "baton.write_now"
_MAX_HEAD_BYTES = 1 << 18
_UNREAD_SECONDS = 300


class _GatheringTransport:
    """Sends all that one turn of the loop writes to a connection with one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._unsent: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._call_soon(self._flush)
        self._unsent.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            self._transport.write(b"".join(unsent))


class _Protocol(HttpToolsProtocol):
    """Gives each request's headers a deadline. uvicorn's own starts only after a reply, and any byte ends it."""

    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _GatheringTransport(transport)))
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's head is over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_expecting()
        self.scope[WRITE_NOW] = self._write_now  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._expect_head()
        super().on_response_complete()

    def _write_now(self, chunk: bytes) -> bool:
        if self.flow.write_paused or self.transport.is_closing():
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    def _expect_head(self) -> None:
        self._stop_expecting()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._deadline:
            self._deadline.cancel()


class _Server(uvicorn.Server):
    stop: asyncio.Event

    async def main_loop(self) -> None:
        """uvicorn's loop wakes ten times a second, but the Date header needs only one update a second."""
        await self.on_tick(0)
        while not await wait_at_most(self.stop, 1):
            await self.on_tick(0)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serving_http(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None) -> AsyncIterator[None]:
    if listener.family != socket.AF_UNIX:
        # Inherited by each connection: the kernel drops a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        backlog=8192,
        http=_Protocol,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    server.stop = asyncio.Event()
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.stop.set()
        await task
