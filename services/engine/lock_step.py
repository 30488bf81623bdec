"""The data-parallel ranks of a mixture of experts, which share the experts and so must run every step together.

Each rank has a TCP connection to rank 0. Before a step, all send a report there, and get every rank's report back.
An idle rank sends nothing, and waits on that connection.
"""

import contextlib
import hmac
import os
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import msgspec
from vllm.distributed.utils import create_tcp_store

from baton.common.engine_channel import Channel
from baton.common.errors import StartError
from baton.common.network import join_address, listen, reachable_host, resolve
from baton.common.nodes import differing_settings
from baton.common.settings import DataParallelRank, WorkerSettings
from baton.v1.engine_pb2 import EngineEvent

_RETRY_SECONDS = 0.1
_MOST_HELLO_BYTES = 1 << 20
_WAKE = b""


class _Hello(msgspec.Struct):
    proof: str  # of the --worker-token, which the workers will send to this address
    rank: int
    worker_address: str
    settings: dict[str, str]


class _Welcome(msgspec.Struct):
    error: str = ""
    id: str = ""
    master_address: str = ""
    store_port: int = 0
    worker_addresses: list[str] = []


class LockStep:
    def __init__(self, rank: int, links: Sequence[Channel]) -> None:
        """Rank 0 has a link to each other rank, in their order."""
        self._rank = rank
        self._links = links
        self._is_running = False

    def wait(self, commands: Channel, seconds: float) -> None:
        """Returns early for a command, or when another rank has work."""
        if not self._is_running:
            select.select([commands, *self._links], [], [], seconds)

    def is_due(self, *, has_work: bool) -> bool:
        """Whether this rank must call `begin_step` before its next step."""
        return has_work or self._is_running or bool(select.select(self._links, [], [], 0)[0])

    def begin_step(self, report: Any, *, has_work: bool) -> tuple[bool, list[Any]]:
        """Returns whether any rank has work, and the other ranks' reports. If one has, all must run the model once."""
        if self._rank == 0 and not self._is_running:
            self._send(_WAKE)
        found = self.gather((has_work, report))
        self._is_running = any(works for works, _ in found)
        return self._is_running, [each for rank, (_, each) in enumerate(found) if rank != self._rank]

    def gather(self, own: Any) -> list[Any]:
        """Returns each rank's value, once all have given theirs. The worker's watchdog limits the wait."""
        if self._rank == 0:
            found = [own, *(msgspec.msgpack.decode(link.receive()) for link in self._links)]
            self._send(msgspec.msgpack.encode(found))
            return found
        self._send(msgspec.msgpack.encode(own))
        while (message := self._links[0].receive()) == _WAKE:
            pass
        return list(msgspec.msgpack.decode(message))

    def _send(self, message: bytes) -> None:
        for link in self._links:
            link.send(message)


class Group:
    """One run of the ranks. Making it waits until they have all come, and this process ends when one of them goes."""

    def __init__(
        self, settings: WorkerSettings, agreed: Mapping[str, str], tell: Callable[[EngineEvent], None]
    ) -> None:
        """`agreed` are the settings that all ranks must have in common."""
        place = settings.data_parallel
        assert place
        self.is_loading = True
        self._tell = tell
        self._hang_seconds = settings.hang_seconds
        proof = hmac.digest((settings.worker_token or "").encode(), b"data-parallel rank", "sha256").hex()
        address = join_address(reachable_host(settings.host, settings.advertise_host), settings.port)
        hello = _Hello(proof, place.rank, address, dict(agreed))
        connections, self._welcome = self._join(place, hello) if place.rank else self._gather_ranks(place, hello)
        if self._welcome.error:
            raise StartError(self._welcome.error)
        self.id = self._welcome.id
        self.other_ranks = [each for rank, each in enumerate(self._welcome.worker_addresses) if rank != place.rank]
        self.lock_step = LockStep(place.rank, [Channel(each) for each in connections])
        threading.Thread(target=self._exit_with_any_rank, args=(connections,), daemon=True).start()

    def configure(self, parallel: Any) -> None:
        """Has vLLM's ranks meet at rank 0's store. Their own would listen on every address, at a port chosen early."""
        parallel.data_parallel_master_ip = self._welcome.master_address
        parallel._data_parallel_master_port_list = [self._welcome.store_port]
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    def _gather_ranks(self, place: DataParallelRank, own: _Hello) -> tuple[list[socket.socket], _Welcome]:
        """It listens only until all have come, so a rank that restarts never joins a run that is under way."""
        joined: dict[int, tuple[socket.socket, _Hello]] = {}
        with listen(place.address, place.port) as listener:
            while missing := [str(rank) for rank in range(1, place.size) if rank not in joined]:
                self._tell(EngineEvent(phase=f"waiting for data-parallel rank {', '.join(missing)}"))
                connection = listener.accept()[0]
                # A rank says nothing between its hello and the welcome, so one that is readable has gone.
                joined = {rank: each for rank, each in joined.items() if not select.select(each[:1], [], [], 0)[0]}
                if hello := self._hello_from(connection, own, joined):
                    joined[hello.rank] = connection, hello
                    if hello.settings != own.settings:
                        break
        connections, hellos = zip(*(joined[rank] for rank in sorted(joined)), strict=True)
        welcome = _Welcome(error=next(filter(None, (_difference(own, each) for each in hellos)), ""))
        if not welcome.error:
            host, listener = str(resolve(place.address)), listen(place.address, 0)
            port = listener.getsockname()[1]
            self._store = create_tcp_store(host, port, listener, is_master=True, wait_for_workers=False)
            welcome = _Welcome("", uuid.uuid4().hex, host, port, [each.worker_address for each in (own, *hellos)])
        for connection in connections:
            Channel(connection).send(msgspec.json.encode(welcome))
        return list(connections), welcome

    def _hello_from(self, connection: socket.socket, own: _Hello, joined: Container[int]) -> _Hello | None:
        """Anything but a missing rank of this cluster is turned away."""
        with contextlib.suppress(OSError, EOFError, msgspec.DecodeError):
            connection.settimeout(self._hang_seconds)
            hello = msgspec.json.decode(Channel(connection).receive(_MOST_HELLO_BYTES), type=_Hello)
            if not hmac.compare_digest(hello.proof.encode(), own.proof.encode()):
                error = "rank 0 has another --worker-token"
            elif hello.rank in joined or hello.rank < 1:
                error = f"data-parallel rank {hello.rank} has joined already: give each node its own --node-rank"
            else:
                self._set_up(connection)
                return hello
            Channel(connection).send(msgspec.json.encode(_Welcome(error=error)))
        connection.close()
        return None

    def _join(self, place: DataParallelRank, hello: _Hello) -> tuple[list[socket.socket], _Welcome]:
        """The worker's limit on a load ends the wait."""
        self._tell(EngineEvent(phase=f"waiting for the other ranks at {join_address(place.address, place.port)}"))
        while True:
            with contextlib.suppress(OSError, EOFError):  # rank 0 may start later, or start again
                connection = socket.create_connection((place.address, place.port), self._hang_seconds)
                self._set_up(connection)
                (link := Channel(connection)).send(msgspec.json.encode(hello))
                return [connection], msgspec.json.decode(link.receive(), type=_Welcome)
            time.sleep(_RETRY_SECONDS)

    def _set_up(self, connection: socket.socket) -> None:
        """Keep-alives find a node that has lost its power or its network while the group was idle."""
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(self._hang_seconds * 1000))

    def _exit_with_any_rank(self, connections: Sequence[socket.socket]) -> None:
        """The main thread may be in a collective by then, which NCCL would leave only after minutes."""
        poller = select.poll()
        for connection in connections:
            poller.register(connection, select.POLLRDHUP)
        poller.poll()
        if self.is_loading:
            with contextlib.suppress(OSError):
                self._tell(EngineEvent(start_error="another data-parallel rank has failed while loading; see its log"))
        os._exit(1)


def _difference(first: _Hello, other: _Hello) -> str:
    names = differing_settings(first.settings, other.settings)
    return f"data-parallel ranks 0 and {other.rank} differ in {names}" if names else ""
