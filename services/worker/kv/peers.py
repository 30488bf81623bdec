"""Channels to the workers whose handles this one reads."""

from typing import TYPE_CHECKING

import grpc

from baton.common.rpc import worker_channel, worker_metadata
from baton.common.tasks import Tasks
from baton.v1.context_pb2_grpc import ContextServiceStub

if TYPE_CHECKING:
    from baton.v1.context_pb2_grpc import ContextServiceAsyncStub

_MAX_CHANNELS = 1024


class Peers:
    def __init__(self, token: str | None, tasks: Tasks) -> None:
        self.metadata = worker_metadata(token)
        self._tasks = tasks
        self._peers: dict[str, tuple[grpc.aio.Channel, ContextServiceAsyncStub]] = {}  # least recently used first

    def stub(self, address: str) -> "ContextServiceAsyncStub":
        peer = self._peers.pop(address, None)
        if peer is None:
            channel = worker_channel(address)
            peer = channel, ContextServiceStub(channel)
        self._peers[address] = peer
        if len(self._peers) > _MAX_CHANNELS:
            self._tasks.spawn(self._peers.pop(next(iter(self._peers)))[0].close())
        return peer[1]

    def connect(self, address: str) -> None:
        self.stub(address)
        self._peers[address][0].get_state(try_to_connect=True)

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1][0].close()
