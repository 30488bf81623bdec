"""What an operator sees of a worker: its probes, metrics and status line."""

import asyncio
import logging

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.common.sizes import CacheBytes
from baton.scheduling.cost import CostModel
from baton.v1.engine_pb2 import Call
from baton.v1.types_pb2 import EngineInfo
from baton.worker.host import EngineHost
from baton.worker.metrics import WorkerMetrics

logger = logging.getLogger(__name__)


class Observer:
    def __init__(self, host: EngineHost, metrics: WorkerMetrics) -> None:
        self._host = host
        self._metrics = metrics
        self._vllm_series = b""
        routes = {"/health": self._health, "/ready": self._ready, "/live": self._live, "/metrics": self._render_metrics}
        self.app = Starlette(routes=[Route(path, handler) for path, handler in routes.items()])

    @property
    def is_serving(self) -> bool:
        return self._host.state in ("ready", "sleeping")

    async def log_status(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            if not self._host.is_idle:
                stats = self._host.stats
                logger.info("Running %d, waiting %d. %s", stats.running, stats.waiting, self._cache().describe())

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"state": self._host.state}, 200 if self.is_serving else 503)

    async def _ready(self, request: Request) -> Response:
        status = 200 if self.is_serving and self._host.is_accepted else 503
        return JSONResponse({"state": self._host.state, "accepted": self._host.is_accepted}, status)

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"state": self._host.state}, 503 if self._host.state == "dead" else 200)

    async def _render_metrics(self, request: Request) -> Response:
        host, metrics = self._host, self._metrics
        # An engine that is asleep or in a long step leaves its last values standing.
        self._vllm_series = (await host.call(Call(render_metrics=True), 2)).value or self._vllm_series
        cache, cost = self._cache(), CostModel.from_proto(host.cost)
        flex_bytes = host.stats.kv_flex_tokens * (host.info.kv_bytes_per_token if host.info else 0)
        metrics.kv_used.set(cache.used - flex_bytes)
        metrics.kv_flex.set(flex_bytes)
        metrics.kv_total.set(cache.total)
        metrics.kv_committed.set(cache.committed)
        metrics.kv_held.set(cache.held)
        metrics.kv_dynamic.set(cache.dynamic)
        for tier in cache.tiers:
            metrics.tier_used.labels(metrics.role, tier.name).set(tier.used_bytes)
            metrics.tier_total.labels(metrics.role, tier.name).set(tier.total_bytes)
        metrics.held_handles.set(len(host.held))
        metrics.running.set(host.stats.running - host.stats.flex_running)
        metrics.waiting.set(host.stats.waiting - host.stats.flex_waiting)
        metrics.flex.set(host.stats.flex_running + host.stats.flex_waiting)
        metrics.sleeping.set(host.state == "sleeping")
        jobs = host.jobs.of_tier(is_flex=False)
        room = host.info.kv_total_tokens if host.info else 0
        metrics.reserved_room.set(sum(job.load.kv_tokens for job in jobs) / room if room else 0)
        metrics.queued_prefill.set(sum(cost.prefill_seconds(job.prefill_left, job.prefilled_tokens) for job in jobs))
        return Response(generate_latest(metrics.registry) + self._vllm_series, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _cache(self) -> CacheBytes:
        return CacheBytes.of(self._host.info or EngineInfo(), self._host.stats)
