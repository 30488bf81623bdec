"""A headless node. It runs its share of the ranks whenever the worker on the first node runs its engine."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

import grpc
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.common.errors import StartError
from baton.common.http import serving_http
from baton.common.network import join_address, listen
from baton.common.nodes import NodeLayout
from baton.common.rpc import worker_channel, worker_metadata
from baton.common.settings import WorkerSettings
from baton.common.tls import Certificates
from baton.v1.nodes_pb2 import JoinRequest, JoinResponse
from baton.v1.nodes_pb2_grpc import NodeServiceStub
from baton.worker.engine import Engine
from baton.worker.host import EngineFailed
from baton.worker.nodes.link import Link

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 2
_CONNECT_TRIES = 1800
_TRIES_PER_LOG_LINE = 5


class HeadlessNode:
    def __init__(self, settings: WorkerSettings, layout: NodeLayout, new_engine: Callable[[str], Engine]) -> None:
        """`new_engine` takes the address at which the ranks meet."""
        self._settings = settings
        self._first_node = join_address(layout.master_addr, settings.port)
        self._new_engine = new_engine
        self._engine: Engine | None = None
        self._report = JoinRequest(node_rank=layout.rank)
        self._order = JoinResponse(state="waiting")
        self._has_new_run = asyncio.Event()
        self._link = Link(self._say, self._hear, settings.hang_seconds)

    def drain(self) -> None:
        """The whole worker drains, and this node's ranks serve until it has."""
        self._report.wants_drain = True
        self._link.has_news.set()

    async def serve(self) -> None:
        """Returns once the worker has drained. Raises StartError or EngineFailed."""
        settings = self._settings
        routes = [Route("/health", self._health), Route("/live", self._live), Route("/metrics", Response())]
        routes.append(Route("/ready", self._health))  # the first node's /ready holds the whole replica back
        async with (
            serving_http(Starlette(routes=routes), listen(settings.host, settings.http_port)),
            self._connected() as channel,
        ):
            if channel:
                await self._follow(channel)

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[grpc.aio.Channel | None]:
        """Yields None if told to stop meanwhile. Each try looks the name up again, as a new pod's may not exist yet."""
        tls = Certificates.of_cluster(self._settings.cluster_tls)
        for tries in range(_CONNECT_TRIES):
            if tries % _TRIES_PER_LOG_LINE == 1:
                logger.info("Waiting for node 0 at %s", self._first_node)
            async with worker_channel(self._first_node, tls) as channel:
                try:
                    await asyncio.wait_for(channel.channel_ready(), _CONNECT_SECONDS)
                except TimeoutError:
                    if not self._report.wants_drain:
                        continue
                yield None if self._report.wants_drain else channel
                return
        raise StartError(f"node 0 has not answered at {self._first_node} in {_CONNECT_TRIES * _CONNECT_SECONDS} s")

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        call = NodeServiceStub(channel).Join(metadata=worker_metadata(self._settings.worker_token))
        running = asyncio.create_task(self._run_engines())
        try:
            fate = await self._link.run(call)
        finally:
            running.cancel()
            await asyncio.wait([running], timeout=30)
        if not self._order.master_addr and call.done():
            raise StartError(f"the worker at {self._first_node} refuses this node: {await call.details()}")
        if self._order.state != "draining":
            raise EngineFailed(self._order.failure or f"node 0 {fate}")

    def _say(self) -> JoinRequest:
        self._report.compiles += bool(self._engine and self._engine.has_compiled())
        return self._report

    def _hear(self, order: JoinResponse) -> None:
        if order.state != self._order.state:
            logger.info("The worker on node 0 is %s", order.state)
        if order.run != self._order.run:
            self._has_new_run.set()
        self._order = order

    async def _run_engines(self) -> None:
        while True:
            self._has_new_run.clear()
            async with self._running(self._order) if self._order.run else contextlib.nullcontext():
                await self._has_new_run.wait()

    @contextlib.asynccontextmanager
    async def _running(self, order: JoinResponse) -> AsyncIterator[None]:
        self._report.run, self._report.failure = order.run, ""
        self._report.agreed.clear()
        engine = self._engine = self._new_engine(order.master_addr)
        watching = asyncio.create_task(self._watch(engine))
        try:
            yield
        finally:
            watching.cancel()
            self._engine = None
            await engine.stop()

    async def _watch(self, engine: Engine) -> None:
        """Only reports. The first node knows whether a rank has died because its run is over."""
        await engine.start()
        while (event := await engine.receive()) and not event.start_error:
            self._report.agreed.update(event.agreed)
            self._link.has_news.set()
        self._report.failure = event.start_error if event else "one of its ranks has died"
        self._link.has_news.set()

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"state": self._order.state}, 200 if self._order.state in ("ready", "sleeping") else 503)

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"state": self._order.state})
