"""The socket on which the workers of `baton up` claim room for their engines.

A worker connects and sends a line with its name. It gets one line when it may load, and another when it must sleep.
Once loaded, it sends the time of its last use whenever that changes. It gives its room back by closing the connection,
so a worker that dies holds none.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from baton.cli.local_workers import LocalWorkers
from baton.common.fork_proxy import is_own_user
from baton.common.network import listen_unix
from baton.common.tasks import Tasks, wait_at_most
from baton.scheduling.room import Claim, Room, Status

_NAME_SECONDS = 10
_POLL_SECONDS = 0.1


class RoomServer:
    def __init__(self, workers: LocalWorkers, longest_wait: float) -> None:
        self._workers = workers
        self._longest_wait = longest_wait
        self._claims: dict[Claim, asyncio.StreamWriter] = {}
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        server = await asyncio.start_unix_server(self._follow, sock=listen_unix(f"\0{self._workers.room_socket}"))
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(server.close)
            stack.push_async_callback((tasks := Tasks()).close)
            tasks.supervise(self._keep_advancing)
            yield

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(TimeoutError, ValueError, OSError):
            if not is_own_user(writer.get_extra_info("socket")):
                return
            name = (await asyncio.wait_for(reader.readline(), _NAME_SECONDS)).decode().removesuffix("\n")
            if not (worker := next((each for each in self._workers.services if name in each.worker_ids), None)):
                return
            self._claims[claim := Claim(id(worker.model), time.monotonic())] = writer
            self._changed.set()
            try:
                async for line in reader:
                    claim.note_use(float(line), time.monotonic())
            finally:
                del self._claims[claim]
                self._changed.set()

    async def _keep_advancing(self) -> None:
        while True:
            self._changed.clear()
            needs = self._workers.needs
            claims = [claim for claim in self._claims if claim.model in needs]  # a removed model's are about to end
            room = Room(claims, needs, self._workers.capacity, self._longest_wait)
            for claim in room.advance(time.monotonic()):
                self._claims[claim].write(f"{claim.status.name}\n".encode())
            if any(claim.status is Status.WAITING for claim in self._claims):
                await wait_at_most(self._changed, _POLL_SECONDS)
            else:
                await self._changed.wait()
