"""Carries an ordinary request's outputs to the API layer."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from baton.frontend.interface import Decoded, Decoder
from baton.v1.types_pb2 import Output

# Each item becomes one event, which is built in one go.
_MOST_MERGED = 256


class Mailbox:
    """Unread items merge. A slow reader costs no more than its reply, and delays nobody."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._unread: deque[Decoded] = deque()
        self._merged = 0
        # A bare future, as an Event costs several times as much for each token.
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def deliver(self, output: Output, decoded: Decoded | None) -> None:
        if decoded is None:
            return
        if self._unread and self._merged < _MOST_MERGED:
            self._decoder.merge(self._unread[-1], decoded)
            self._merged += 1
            return
        self._unread.append(decoded)
        self._merged = 0
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> AsyncGenerator[Decoded, None]:
        while True:
            if self._unread:
                await asyncio.sleep(0)  # a backlog must not hold the loop
            while not self._unread:
                self._waiter = self._loop.create_future()
                await self._waiter
            decoded = self._unread.popleft()
            finished = decoded.finished
            yield decoded
            if finished:
                return
