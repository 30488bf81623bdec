"""WorkerService: reports to routers, and the lifecycle calls."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

import grpc

from baton.common.fingerprint import model_version
from baton.common.model_names import names_in_flags
from baton.common.rpc import status_text
from baton.common.settings import WorkerSettings
from baton.common.tasks import wait_at_most
from baton.common.weights import adapter_rank
from baton.v1 import worker_pb2 as pb
from baton.v1.engine_pb2 import Call
from baton.v1.worker_pb2_grpc import WorkerServiceServicer
from baton.worker.host import EngineHost
from baton.worker.kv.peers import Peers

Context = grpc.aio.ServicerContext[Any, Any]

_QUIET_REPORT_SECONDS = 0.4
_BUSY_REPORT_SECONDS = 0.1
_PROBE_SECONDS = 1.0
_ADAPTER_SECONDS = 120


class WorkerService(WorkerServiceServicer):
    def __init__(self, worker_id: str, role: str, settings: WorkerSettings, host: EngineHost, peers: Peers) -> None:
        self._id = worker_id
        self._role = role
        self._settings = settings
        self._host = host
        self._peers = peers
        self._names = names_in_flags(settings.model, settings.vllm_args)
        rank = settings.data_parallel
        self._group = pb.Group(id=rank.group, rank=rank.rank, size=rank.size) if rank else None

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        host, news = self._host, asyncio.Event()
        host.listeners.add(news)
        try:
            with host.cache.feed() as cache, host.tiers.feed() as tiers:
                while True:
                    news.clear()
                    yield pb.WatchResponse(
                        worker_id=self._id,
                        role=self._role,
                        state=host.state,
                        pid=os.getpid(),
                        info=host.info,
                        stats=host.stats,
                        cost=host.cost,
                        held_handles=len(host.held),
                        other_load=host.jobs.load_of_others(request.router_id),
                        prefilled_tokens=host.jobs.prefilled_for(request.router_id),
                        other_flex_load=host.jobs.load_of_others(request.router_id, is_flex=True),
                        flex_prefilled_tokens=host.jobs.prefilled_for(request.router_id, is_flex=True),
                        cache_events=cache.take(),
                        tier_events=tiers.take(),
                        grown_tokens=host.jobs.grown_tokens(),
                        phase=host.loading_phase,
                        loading_seconds=host.loading_seconds,
                        model=self._settings.model,
                        version=model_version(host.info, self._settings.rollout) if host.info else "",
                        rollout=self._settings.rollout or "",
                        lineage=self._settings.lineage or "",
                        http_port=self._settings.http_port,
                        model_names=self._names.model,
                        group=self._group,
                        adapter_names=self._names.adapters,
                        awaits_acceptance=not host.is_accepted,
                        is_finishing=host.is_finishing,
                    )
                    await asyncio.sleep(_BUSY_REPORT_SECONDS)
                    await wait_at_most(news, max(_QUIET_REPORT_SECONDS, request.quiet_seconds))
        finally:
            host.listeners.remove(news)

    async def Connect(self, request: pb.ConnectRequest, context: Context) -> pb.ConnectResponse:
        self._peers.connect(request.worker_address)
        await self._call(Call(connect=request.kv_endpoint), 5, context, grpc.StatusCode.UNAVAILABLE)
        return pb.ConnectResponse()

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        """Routers also ask this after a crash, when the engine here may be dying too."""
        self._host.wake()
        if self._host.state == "ready":
            await self._host.call(Call(), _PROBE_SECONDS)  # one that is only slow still counts as alive
        if self._host.state == "dead":
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the engine has died")
        return pb.WakeResponse()

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        self._host.drain()
        return pb.DrainResponse()

    async def Accept(self, request: pb.AcceptRequest, context: Context) -> pb.AcceptResponse:
        self._host.is_accepted = True
        return pb.AcceptResponse()

    async def Finish(self, request: pb.FinishRequest, context: Context) -> pb.FinishResponse:
        self._host.finish()
        return pb.FinishResponse()

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        await self._call(Call(load_adapter=request.adapter), _ADAPTER_SECONDS, context)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        await self._call(Call(unload_adapter=request.adapter), _ADAPTER_SECONDS, context)
        return pb.UnloadAdapterResponse()

    async def DescribeAdapter(self, request: pb.DescribeAdapterRequest, context: Context) -> pb.DescribeAdapterResponse:
        try:
            return pb.DescribeAdapterResponse(rank=await asyncio.to_thread(adapter_rank, request.adapter.path))
        except (OSError, ValueError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, status_text(str(error)))

    async def _call(
        self, call: Call, seconds: float, context: Context, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    ) -> None:
        if error := (await self._host.call(call, seconds)).error:
            await context.abort(
                code if self._host.state == "ready" else grpc.StatusCode.UNAVAILABLE, status_text(error)
            )
