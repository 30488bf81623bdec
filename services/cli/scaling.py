"""Starts and stops the workers of a running `baton up`, and carries out `baton scale`."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import aiohttp

from baton.cli.control import ScaleRequest
from baton.cli.layout import Layout
from baton.cli.models import Model, added_model
from baton.cli.preflight import fetch_once_checked
from baton.cli.services import LOOPBACK
from baton.cli.supervisor import Supervisor
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import StartError
from baton.common.settings import Role
from baton.common.tasks import in_daemon_thread


class Scaling:
    def __init__(self, layout: Layout, supervisor: Supervisor) -> None:
        self._layout = layout
        self._workers = layout.workers
        self._supervisor = supervisor

    def lower_min_workers(self) -> None:
        """A router that restarts waits only for as many workers as the first model has."""
        needed = max(1, sum(spec.size for spec in self._workers.of(self._workers.first_model)))
        for router in self._layout.routers:
            router.environment = {**router.environment, "BATON_MIN_WORKERS": str(needed)}

    async def apply(self, request: ScaleRequest) -> None:
        workers, counts = self._workers, request.counts
        if request.add_model:
            workers.add_model(model := added_model(request.add_model))
            self._layout.releases.begin_again(model)
            counts = {role: count or 0 for role, count in model.counts.items()}
        else:
            model = workers.find(request.model) if request.model else workers.first_model
        if model.lineage in workers.shares:
            raise StartError(f"{model.lineage} has a canary: end that first, with `baton update` --promote or --undo")
        leaving = [spec for role, count in counts.items() for spec in workers.of(model, role)[count:]]
        missing = {role: max(0, count - len(workers.of(model, role))) for role, count in counts.items()}
        if len(leaving) == len(workers.services) and not any(missing.values()):
            raise StartError("a cluster needs at least one worker")
        if any(missing.values()):
            # First, so that the streams of those that leave have somewhere to go.
            await self._add(model, missing, may_take_turns=bool(request.add_model))
        await self.remove(leaving)

    def start(self, specs: Sequence[WorkerSpec]) -> None:
        for spec in specs:
            self._supervisor.add(self._workers.services[spec])
        self._workers.write_addresses()

    async def until_ready(self, specs: Sequence[WorkerSpec]) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            for spec in specs:
                for port in spec.ports("http_port"):
                    await self._until_ready(session, spec, port)

    async def remove(self, specs: Sequence[WorkerSpec]) -> None:
        with contextlib.suppress(StartError):  # a full disk must not keep workers from stopping
            self._workers.write_traffic(leaving=specs)
        await asyncio.gather(*(self._supervisor.remove(self._workers.services[spec]) for spec in specs))
        self._workers.remove(specs)
        self.lower_min_workers()

    async def _add(self, model: Model, counts: Mapping[Role, int], *, may_take_turns: bool) -> None:
        # Planning may ask the hub.
        specs = await asyncio.to_thread(self._workers.plan_more, model, counts, may_take_turns=may_take_turns)
        try:
            await in_daemon_thread(lambda: fetch_once_checked(self._layout, specs))
        except StartError:
            self._workers.remove(specs)
            raise
        try:
            self.start(specs)
            await self.until_ready(specs)
        except StartError:
            await self.remove(specs)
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
