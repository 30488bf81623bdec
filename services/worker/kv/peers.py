"""Channels to the workers whose handles this one reads."""

from typing import TYPE_CHECKING, NamedTuple

import grpc

from baton.common.rpc import worker_channel, worker_metadata
from baton.common.tasks import Tasks
from baton.common.tls import Certificates, Pems
from baton.v1.context_pb2_grpc import ContextServiceStub

if TYPE_CHECKING:
    from baton.v1.context_pb2_grpc import ContextServiceAsyncStub

_MAX_CHANNELS = 1024
_LAST_CALLS_SECONDS = 60


class _Peer(NamedTuple):
    channel: grpc.aio.Channel
    stub: "ContextServiceAsyncStub"
    certificates: Pems | None


class Peers:
    def __init__(self, token: str | None, tls: Certificates | None, tasks: Tasks) -> None:
        self.metadata = worker_metadata(token)
        self._tls = tls
        self._tasks = tasks
        self._peers: dict[str, _Peer] = {}  # least recently used first

    def stub(self, address: str) -> "ContextServiceAsyncStub":
        peer = self._peers.pop(address, None)
        if peer and self._is_outdated(peer):
            self._tasks.spawn(peer.channel.close(_LAST_CALLS_SECONDS))  # it would reconnect with old certificates
            peer = None
        if peer is None:
            certificates = self._tls.current() if self._tls else None
            channel = worker_channel(address, self._tls)
            peer = _Peer(channel, ContextServiceStub(channel), certificates)
        self._peers[address] = peer
        if len(self._peers) > _MAX_CHANNELS:
            self._tasks.spawn(self._peers.pop(next(iter(self._peers))).channel.close())
        return peer.stub

    def connect(self, address: str) -> None:
        self.stub(address)
        self._peers[address].channel.get_state(try_to_connect=True)

    def _is_outdated(self, peer: _Peer) -> bool:
        if self._tls is None or peer.channel.get_state() == grpc.ChannelConnectivity.READY:
            return False
        return peer.certificates != self._tls.current()

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1].channel.close()
