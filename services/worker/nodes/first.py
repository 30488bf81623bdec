"""The first node of a worker that spans nodes. It runs the worker itself, and tells the others when to run ranks."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc

from baton.common.network import reachable_host
from baton.common.nodes import NodeLayout, differing_settings
from baton.common.settings import Role, WorkerSettings
from baton.common.tasks import wait_at_most
from baton.v1.engine_pb2 import EngineCommand, EngineEvent
from baton.v1.nodes_pb2 import JoinRequest, JoinResponse
from baton.v1.nodes_pb2_grpc import NodeServiceServicer, add_NodeServiceServicer_to_server
from baton.worker.engine import Engine
from baton.worker.host import EngineFailed, EngineHost
from baton.worker.nodes.link import Link
from baton.worker.server import Worker

_LOOK_SECONDS = 0.5


def first_node(
    role: Role, settings: WorkerSettings, layout: NodeLayout, new_engine: Callable[[str], Engine]
) -> tuple[Worker, "HeadlessNodes"]:
    """The worker, and a service for it to serve. `new_engine` takes the address at which the ranks meet."""
    master_addr = reachable_host(settings.host, settings.advertise_host)
    worker = Worker(role, settings, lambda: SpanningEngine(new_engine(master_addr), nodes))
    nodes: HeadlessNodes = HeadlessNodes(worker.host, layout.count, master_addr, settings.hang_seconds)
    return worker, nodes


class HeadlessNodes(NodeServiceServicer):
    """Once a node has joined, its loss or failure is the worker's. vLLM's ranks cannot go on without one of them."""

    name = "baton.v1.NodeService"

    def __init__(self, host: EngineHost, count: int, master_addr: str, hang_seconds: float) -> None:
        self.failure = ""
        self.is_complete = asyncio.Event()  # every node has joined, or one has failed
        self.run_is_over = asyncio.Event()
        self._host = host
        self._count = count
        self._master_addr = master_addr
        self._hang_seconds = hang_seconds
        self._reports: dict[int, JoinRequest] = {}
        self._links: list[Link[JoinResponse, JoinRequest]] = []
        self._runs = itertools.count(1)
        self._run = 0
        self._agreed: Mapping[str, str] = {}

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(1, self._count) if rank not in self._reports]

    @property
    def compiles(self) -> int:
        return sum(report.compiles for report in self._reports.values())

    def add_to(self, server: grpc.aio.Server) -> None:
        add_NodeServiceServicer_to_server(self, server)

    def begin_run(self) -> None:
        self._run, self._agreed = next(self._runs), {}
        self.run_is_over.clear()
        self._announce()

    def end_run(self) -> None:
        self._run = 0
        self.run_is_over.set()
        self._announce()

    def require(self, agreed: Mapping[str, str]) -> None:
        """Takes the settings of this node's engine, which the others must have too."""
        self._agreed = agreed
        for report in self._reports.values():
            self._check(report)

    async def Join(  # type: ignore[override]
        self, requests: AsyncIterator[JoinRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        first = await asyncio.wait_for(context.read(), self._hang_seconds)
        if first is grpc.aio.EOF:
            return
        rank = first.node_rank
        if rank not in self.missing:
            why = "has joined already" if rank in self._reports else f"is not among its --nnodes {self._count}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"--node-rank {rank} {why}")
        self._hear(first)
        if not self.missing:
            self.is_complete.set()
        link = Link(self._order, self._hear, self._hang_seconds)
        self._links.append(link)
        self._host.listeners.add(link.has_news)
        fate = "has gone"
        try:
            fate = await link.run(context)
        finally:
            self._fail(f"node {rank} {fate}")

    def _order(self) -> JoinResponse:
        return JoinResponse(run=self._run, master_addr=self._master_addr, state=self._host.state, failure=self.failure)

    def _hear(self, report: JoinRequest) -> None:
        self._reports[report.node_rank] = report
        if report.wants_drain and not self._host.draining.is_set():
            self._host.drain()
        self._check(report)

    def _check(self, report: JoinRequest) -> None:
        if not self._run or report.run != self._run:
            return  # ranks may fail in any way once their run is over
        if report.failure:
            self._fail(f"node {report.node_rank} has failed: {report.failure}")
        elif self._agreed and report.agreed and (names := differing_settings(self._agreed, dict(report.agreed))):
            self._fail(f"nodes 0 and {report.node_rank} differ in {names}")

    def _fail(self, why: str) -> None:
        self.failure = self.failure or why
        self.is_complete.set()
        self.end_run()
        self._host.wake()  # if it sleeps, its next engine fails at once

    def _announce(self) -> None:
        for link in self._links:
            link.has_news.set()


class SpanningEngine:
    """One run of the engine on all nodes. It raises EngineFailed where it knows which node is at fault."""

    def __init__(self, own: Engine, nodes: HeadlessNodes) -> None:
        self._own = own
        self._nodes = nodes
        self._stopping: asyncio.Task[None] | None = None
        self._compiles = 0

    async def start(self) -> None:
        """The ranks start in `receive`, which can tell what they wait for."""

    def send(self, command: EngineCommand) -> None:
        self._own.send(command)

    async def receive(self) -> EngineEvent | None:
        nodes = self._nodes
        if self._stopping is None and (waiting := await self._start_when_complete()):
            return waiting
        event = None if nodes.failure else await self._own.receive()
        if nodes.failure:
            raise EngineFailed(nodes.failure)
        if event and event.agreed:
            nodes.require(dict(event.agreed))
        return event

    def has_compiled(self) -> bool:
        before, self._compiles = self._compiles, self._nodes.compiles
        return self._own.has_compiled() or self._compiles > before

    async def stop(self) -> None:
        self._nodes.end_run()
        await (self._stopping or self._own.stop())

    async def _start_when_complete(self) -> EngineEvent | None:
        nodes = self._nodes
        if not await wait_at_most(nodes.is_complete, _LOOK_SECONDS):
            return EngineEvent(phase=f"waiting for --node-rank {', '.join(map(str, nodes.missing))}")
        if not nodes.failure:
            nodes.begin_run()
            await self._own.start()
            self._stopping = asyncio.create_task(self._stop_with_the_run())
        return None

    async def _stop_with_the_run(self) -> None:
        """Ends a `receive` too, which would otherwise wait on ranks that wait on a lost node."""
        await self._nodes.run_is_over.wait()
        await self._own.stop()
