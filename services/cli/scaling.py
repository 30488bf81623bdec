"""The control socket of a running `baton up`, which carries out `baton scale`."""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

import aiohttp
import msgspec

from baton.cli.control import ScaleReply, ScaleRequest, control_address
from baton.cli.layout import Layout
from baton.cli.models import Model, added_model
from baton.cli.preflight import fetch_once_checked
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Supervisor
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import StartError
from baton.common.fork_proxy import is_own_user
from baton.common.network import listen_unix
from baton.common.settings import Role
from baton.common.tasks import in_daemon_thread

_REQUEST_SECONDS = 10


class Scaling:
    def __init__(self, layout: Layout, supervisor: Supervisor) -> None:
        self._layout = layout
        self._workers = layout.workers
        self._supervisor = supervisor
        self._one_at_a_time = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as servers:
            for port in self._layout.http_ports:
                server = await asyncio.start_unix_server(self._answer, sock=listen_unix(control_address(port)))
                servers.callback(server.close)
            yield

    def lower_min_workers(self) -> None:
        """A router that restarts waits only for as many workers as the first model has."""
        needed = max(1, sum(spec.size for spec in self._workers.of(self._workers.first_model)))
        for router in self._layout.routers:
            router.environment = {**router.environment, "BATON_MIN_WORKERS": str(needed)}

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(TimeoutError, ValueError, OSError):
            if not is_own_user(writer.get_extra_info("socket")):
                return
            writer.write(msgspec.json.encode(self._layout.info) + b"\n")
            line = await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS)
            request = msgspec.json.decode(line, type=ScaleRequest)
            try:
                async with self._one_at_a_time:
                    await self._apply(request)
                reply = ScaleReply(workers=self._workers.worker_ids)
            except (StartError, argparse.ArgumentTypeError) as error:
                reply = ScaleReply(str(error))
            writer.write(msgspec.json.encode(reply) + b"\n")

    async def _apply(self, request: ScaleRequest) -> None:
        workers, counts = self._workers, request.counts
        if not self._supervisor.has_started():
            raise StartError("`baton up` is still starting")
        if request.add_model:
            workers.add_model(model := added_model(request.add_model))
            counts = {role: count or 0 for role, count in model.counts.items()}
        elif (name := request.model or workers.first_model.name) in workers.models:
            model = workers.models[name]
        else:
            raise StartError(f"no model is named {name!r}; there are: {', '.join(workers.models)}")
        leaving = [spec for role, count in counts.items() for spec in workers.of(model, role)[count:]]
        missing = {role: max(0, count - len(workers.of(model, role))) for role, count in counts.items()}
        if len(leaving) == len(workers.services) and not any(missing.values()):
            raise StartError("a cluster needs at least one worker")
        if any(missing.values()):
            # First, so that the streams of those that leave have somewhere to go.
            await self._add(model, missing, may_take_turns=bool(request.add_model))
        await self._remove(leaving)

    async def _add(self, model: Model, counts: Mapping[Role, int], *, may_take_turns: bool) -> None:
        # Planning may ask the hub.
        specs = await asyncio.to_thread(self._workers.plan_more, model, counts, may_take_turns=may_take_turns)
        try:
            await in_daemon_thread(lambda: fetch_once_checked(self._layout, specs))
            self._workers.write_addresses()
        except StartError:
            self._workers.remove(specs)
            raise
        for spec in specs:
            self._supervisor.add(self._workers.services[spec])
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
                for spec in specs:
                    for port in spec.ports("http_port"):
                        await self._until_ready(session, spec, port)
        except StartError:
            await self._remove(specs)
            raise

    async def _until_ready(self, session: aiohttp.ClientSession, spec: WorkerSpec, port: int) -> None:
        """A worker that takes too long over its start exits by itself."""
        while not (why := self._workers.services[spec].last_exit):
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"http://{LOOPBACK}:{port}/health") as health:
                    if health.ok:
                        return
            await asyncio.sleep(0.25)
        raise StartError(f"{spec.name} did not start: {why}")

    async def _remove(self, specs: list[WorkerSpec]) -> None:
        await asyncio.gather(*(self._supervisor.remove(self._workers.services[spec]) for spec in specs))
        self._workers.remove(specs)
        self.lower_min_workers()
