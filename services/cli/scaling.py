"""The control socket of a running `baton up`, which carries out `baton scale`."""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

import aiohttp
import msgspec

from baton.cli.control import Answer, Order, control_address
from baton.cli.crew import Member
from baton.cli.layout import Layout
from baton.cli.models import Model, added_model
from baton.cli.preflight import fetch_once_checked
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Supervisor
from baton.common.errors import StartError
from baton.common.fork_proxy import is_own_user
from baton.common.network import listen_unix
from baton.common.settings import Role
from baton.common.tasks import in_daemon_thread

_ORDER_SECONDS = 10


class Scaling:
    def __init__(self, layout: Layout, supervisor: Supervisor) -> None:
        self._layout = layout
        self._crew = layout.crew
        self._supervisor = supervisor
        self._one_at_a_time = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as servers:
            for port in self._layout.http_ports:
                server = await asyncio.start_unix_server(self._answer, sock=listen_unix(control_address(port)))
                servers.callback(server.close)
            yield

    def excuse_further_models(self) -> None:
        """A router that restarts waits only for as many workers as the first model has."""
        needed = max(1, len(self._crew.of(next(iter(self._crew.models)))))
        for router in self._layout.routers:
            router.environment = {**router.environment, "BATON_MIN_WORKERS": str(needed)}

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(TimeoutError, ValueError, OSError):
            if not is_own_user(writer.get_extra_info("socket")):
                return
            writer.write(msgspec.json.encode(self._layout.greeting) + b"\n")
            order = msgspec.json.decode(await asyncio.wait_for(reader.readline(), _ORDER_SECONDS), type=Order)
            try:
                async with self._one_at_a_time:
                    await self._obey(order)
                answer = Answer(workers=[member.name for member in self._crew.members])
            except (StartError, argparse.ArgumentTypeError) as error:
                answer = Answer(str(error))
            writer.write(msgspec.json.encode(answer) + b"\n")

    async def _obey(self, order: Order) -> None:
        crew, counts = self._crew, order.counts
        if not self._supervisor.has_started():
            raise StartError("`baton up` is still starting")
        if order.add_model:
            crew.add_model(model := added_model(order.add_model))
            counts = {role: count or 0 for role, count in model.counts.items()}
        elif (name := order.model or next(iter(crew.models))) in crew.models:
            model = crew.models[name]
        else:
            raise StartError(f"no model is named {name!r}; there are: {', '.join(crew.models)}")
        leaving = [member for role, count in counts.items() for member in crew.of(model.name, role)[count:]]
        missing = {role: max(0, count - len(crew.of(model.name, role))) for role, count in counts.items()}
        if len(leaving) == len(crew.members) and not any(missing.values()):
            raise StartError("a cluster needs at least one worker")
        if any(missing.values()):
            await self._grow(model, missing)  # first, so that the streams of those that leave have somewhere to go
        await self._dismiss(leaving)

    async def _grow(self, model: Model, counts: Mapping[Role, int]) -> None:
        members = await asyncio.to_thread(self._crew.grow, model, counts)  # it may ask the hub
        try:
            await in_daemon_thread(lambda: fetch_once_checked(self._layout, members))
            self._crew.list_addresses()
        except StartError:
            self._crew.dismiss(members)
            raise
        for member in members:
            self._supervisor.add(self._crew.members[member])
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
                for member in members:
                    await self._until_ready(session, member)
        except StartError:
            await self._dismiss(members)
            raise

    async def _until_ready(self, session: aiohttp.ClientSession, member: Member) -> None:
        """A worker that takes too long over its start exits by itself."""
        while not (why := self._crew.members[member].last_exit):
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"http://{LOOPBACK}:{member.settings['http_port']}/health") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(0.25)
        raise StartError(f"{member.name} did not start: {why}")

    async def _dismiss(self, members: list[Member]) -> None:
        await asyncio.gather(*(self._supervisor.remove(self._crew.members[member]) for member in members))
        self._crew.dismiss(members)
        self.excuse_further_models()
