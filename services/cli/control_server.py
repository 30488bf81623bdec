"""The control socket of a running `baton up`, which takes `baton scale` and `baton update` one at a time."""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import msgspec

from baton.cli.control import ScaleReply, ScaleRequest
from baton.cli.layout import Layout
from baton.cli.scaling import Scaling
from baton.cli.supervisor import Supervisor
from baton.cli.updating import Updating
from baton.common.errors import StartError
from baton.common.fork_proxy import is_own_user
from baton.common.network import listen_unix
from baton.common.tasks import Tasks
from baton.common.updates import UpdateEvent, UpdateRequest, control_address

_REQUEST_SECONDS = 10
_REQUESTS = msgspec.json.Decoder(ScaleRequest | UpdateRequest)

Reply = Callable[[ScaleReply | UpdateEvent], None]


class ControlServer:
    def __init__(self, layout: Layout, supervisor: Supervisor) -> None:
        self._layout = layout
        self._supervisor = supervisor
        self._scaling = Scaling(layout, supervisor)
        self._updating = Updating(layout, self._scaling, supervisor)
        self._one_at_a_time = asyncio.Lock()
        self._tasks = Tasks()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._tasks.close)
            for port in self._layout.http_ports:
                server = await asyncio.start_unix_server(self._answer, sock=listen_unix(control_address(port)))
                stack.callback(server.close)
            yield

    def on_started(self) -> None:
        async def resume() -> None:
            async with self._one_at_a_time:
                await self._updating.resume_canaries()

        self._scaling.lower_min_workers()
        self._tasks.spawn(resume())

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def reply(message: object) -> None:
            if not writer.is_closing():
                writer.write(msgspec.json.encode(message) + b"\n")

        with contextlib.closing(writer), contextlib.suppress(TimeoutError, ValueError, OSError):
            if not is_own_user(writer.get_extra_info("socket")):
                return None
            reply(self._layout.info)
            request = _REQUESTS.decode(await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS))
            if isinstance(request, ScaleRequest):
                return await self._scale(request, reply)
            update = self._tasks.spawn(self._update(request, reply))
            update.add_done_callback(lambda _: writer.close())
            try:
                await reader.read(1)  # it ends when either side closes the connection
            finally:
                update.cancel()

    async def _scale(self, request: ScaleRequest, reply: Reply) -> None:
        try:
            self._require_started()
            async with self._one_at_a_time:
                await self._scaling.apply(request)
            reply(ScaleReply(workers=self._layout.workers.worker_ids))
        except (StartError, argparse.ArgumentTypeError) as error:
            reply(ScaleReply(str(error)))

    async def _update(self, request: UpdateRequest, reply: Reply) -> None:
        try:
            self._require_started()
            if self._one_at_a_time.locked():
                reply(UpdateEvent("working", "Waiting for an earlier change to end"))
            async with self._one_at_a_time:
                await self._updating.apply(request, reply)
        except StartError as error:
            reply(UpdateEvent("failed", str(error)))

    def _require_started(self) -> None:
        if not self._supervisor.has_started():
            raise StartError("`baton up` is still starting")
