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
        self._filled = asyncio.Event()

    def deliver(self, output: Output, decoded: Decoded | None) -> None:
        if decoded is None:
            return
        if self._unread is None:
            self._unread = decoded
            self._filled.set()
        else:
            self._decoder.merge(self._unread, decoded)

    async def read(self) -> AsyncGenerator[Decoded, None]:
        while await self._filled.wait():
            decoded, self._unread = self._unread, None
            self._filled.clear()
            assert decoded is not None
            finished = decoded.finished
            yield decoded
            if finished:
                return
