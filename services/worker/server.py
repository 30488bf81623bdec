"""One worker process, from its first listening socket to the end of its drain."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import grpc

from baton.common.fingerprint import model_version
from baton.common.http import serving_http
from baton.common.network import is_loopback, join_address, listen, reachable_host
from baton.common.rpc import RpcServer
from baton.common.settings import Role, WorkerSettings
from baton.common.tasks import Tasks
from baton.common.tls import Certificates
from baton.common.tracing import Tracer
from baton.common.updates import FINISH_SECONDS
from baton.state.members import HEARTBEAT_SECONDS, Member, Members
from baton.state.store import RedisAway, Store
from baton.v1.engine_pb2 import Submit
from baton.v1.group_pb2 import INTENT_DRAIN
from baton.v1.types_pb2 import DisaggregatedParams, Output
from baton.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from baton.worker.engine import Engine
from baton.worker.engine_life import EngineLife
from baton.worker.host import EngineHost
from baton.worker.jobs import ActiveJob
from baton.worker.kv.fetch import fetch_and_run
from baton.worker.kv.peers import Peers
from baton.worker.metrics import WorkerMetrics
from baton.worker.observe import Observer
from baton.worker.rpc.service import WorkerService

logger = logging.getLogger(__name__)

# A worker that drains stays this long after its last work, so that every router hears that it leaves as planned.
_LINGER_SECONDS = 0.7
_POLL_SECONDS = 0.05


class Service(Protocol):
    name: str

    def add_to(self, server: grpc.aio.Server) -> None: ...


class Worker:
    def __init__(self, role: Role, settings: WorkerSettings, new_engine: Callable[[], Engine]) -> None:
        self.settings = settings
        self.tasks = Tasks()
        self.metrics = WorkerMetrics(role, settings.model)
        self._tls = Certificates.of_cluster(settings.cluster_tls)
        self.peers = Peers(settings.worker_token, self._tls, self.tasks)
        self._tracer = Tracer(role, settings.otlp_traces_endpoint)
        self.host = EngineHost(settings, self.metrics, self._tracer)
        self.engine_life = EngineLife(self.host, settings, new_engine)
        address = join_address(reachable_host(settings.host, settings.advertise_host), settings.port)
        worker_id = settings.id or f"{role}-{socket.gethostname()}-{settings.port}"
        self._member = Member(worker_id, role, address, os.getpid())
        self._store = Store(settings.redis, settings.cluster)
        self._observer = Observer(self.host, self.metrics)

    def start_job(
        self, submit: Submit, params: DisaggregatedParams | None, on_output: Callable[[Output], None]
    ) -> ActiveJob | None:
        """`params` name another worker's pin to fetch first. A job that is refused gets its failure as an output."""
        active = self.host.accept(submit.job, "context" if submit.hold else "generation", on_output)
        if active and params:
            self.tasks.spawn(fetch_and_run(submit, active, params, self.host, self.peers))
        elif active:
            self.host.submit(submit)
        return active

    async def serve(self, services: Sequence[Service]) -> None:
        """Returns once drained. Raises StartError or EngineFailed."""
        settings, member = self.settings, self._member
        if not (settings.worker_token or self._tls or is_loopback(settings.host)):
            logger.warning("Listening beyond loopback without --worker-token: anyone who can connect can use it")
        rpc = RpcServer(token=settings.worker_token)
        control = WorkerService(member.id, member.role, settings, self.host, self.peers)
        add_WorkerServiceServicer_to_server(control, rpc.server)
        for service in services:
            service.add_to(rpc.server)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._tracer.close)
            stack.push_async_callback(self._leave)
            stack.push_async_callback(self.peers.close)
            stack.push_async_callback(self.tasks.close)
            listen(settings.host, settings.kv_port).close()  # or a taken port shows only once the model has loaded
            await stack.enter_async_context(serving_http(self._observer.app, listen(settings.host, settings.http_port)))
            names = ["baton.v1.WorkerService", *(each.name for each in services)]
            credentials = self._tls.server_credentials(checks_clients=True) if self._tls else None
            await rpc.start(settings.host, settings.port, names, credentials)
            stack.push_async_callback(rpc.server.stop, 0.2)  # long enough for last outputs to leave
            self.tasks.supervise(lambda: self._observer.log_status(settings.status_seconds))
            lives = [asyncio.create_task(each) for each in (self.engine_life.run(), self._beat(rpc), self._drain())]
            try:
                (await asyncio.wait(lives, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
            finally:
                for life in lives:
                    life.cancel()
                await asyncio.wait(lives, timeout=15)

    async def _beat(self, rpc: RpcServer) -> None:
        members = Members(self._store)
        while True:
            await rpc.set_serving(self._observer.is_serving)
            with contextlib.suppress(RedisAway):
                if info := self.host.info:
                    await members.beat(self._member, info.fingerprint, model_version(info, self.settings.rollout))
                else:
                    await members.beat(self._member)
            await asyncio.sleep(2 * HEARTBEAT_SECONDS)

    async def _drain(self) -> None:
        """The routers see the state, and move the streams to other workers if there are any."""
        await self.host.draining.wait()
        logger.info("Draining")
        host, began = self.host, time.monotonic()
        await host.other_ranks.tell(INTENT_DRAIN)
        while time.monotonic() - began < max(self.settings.drain_seconds, FINISH_SECONDS * host.is_finishing):
            if host.idle_seconds <= _LINGER_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
            elif await host.other_ranks.need_engines(INTENT_DRAIN):
                await asyncio.sleep(_LINGER_SECONDS)
            elif host.is_idle:
                return
        if host.jobs.active:
            logger.warning("The drain's time is up, with %d jobs left", len(host.jobs.active))

    async def _leave(self) -> None:
        with contextlib.suppress(RedisAway):
            if self._store.is_up:
                await Members(self._store).leave(self._member.id)
        await self._store.close()
