"""Carries an ordinary request's outputs to the API layer."""

import asyncio
from collections.abc import AsyncGenerator

from baton.engine.interface import Decoded, Decoder
from baton.v1.types_pb2 import Output


class Mailbox:
    """Holds one item, into which later ones merge. A slow reader costs no more than its reply, and delays nobody."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._unread: Decoded | None = None
        # A bare future, as an Event costs several times as much for each token.
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def deliver(self, output: Output, decoded: Decoded | None) -> None:
        if decoded is None:
            return
        if self._unread is None:
            self._unread = decoded
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)
        else:
            self._decoder.merge(self._unread, decoded)

    async def read(self) -> AsyncGenerator[Decoded, None]:
        while True:
            while self._unread is None:
                self._waiter = self._loop.create_future()
                await self._waiter
            decoded, self._unread = self._unread, None
            finished = decoded.finished
            yield decoded
            if finished:
                return
