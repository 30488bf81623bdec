"""What one router process holds, and the loop that keeps it in step with Redis."""

import asyncio
import contextlib
import os
import socket
import time
from collections import deque
from typing import Any

from baton.common.network import join_address, reachable_host
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.tracing import Tracer
from baton.frontend.interface import ApiLayer
from baton.router.metrics import RouterMetrics
from baton.router.pool.pool import Pool
from baton.router.request.recorder import Telemetry
from baton.router.request.registry import Registry
from baton.router.request.request import Shared
from baton.state.members import HEARTBEAT_SECONDS, Member, Members
from baton.state.records import Records
from baton.state.responses import Responses
from baton.state.store import RedisAway, Store
from baton.state.token_logs import TokenLogs

_RATE_SAMPLES = 20


class Router:
    def __init__(self, settings: RouterSettings, process: int = 0) -> None:
        name = settings.id or f"router-{socket.gethostname()}-{settings.port}"
        self.id = f"{name}.{process}" if settings.processes > 1 else name
        address = join_address(reachable_host(settings.host, settings.advertise_host), settings.port)
        self.url = f"{'https' if settings.ssl_certfile else 'http'}://{address}"
        self.settings = settings
        self.store = Store(settings.redis, settings.cluster)
        self.metrics = RouterMetrics()
        self.records = Records(self.store, settings.retention_seconds, self.metrics.dropped_records.inc)
        self.token_logs = TokenLogs(self.store, settings.retention_seconds)
        tracer = Tracer("router", settings.otlp_traces_endpoint)
        self.telemetry = Telemetry(self.metrics, self.records, tracer, settings.first_token_target)
        self.pool = Pool(self.id, settings, self.store)
        self._members = Members(self.store)
        responses = Responses(self.store, settings.retention_seconds)
        shared = Shared(self.id, settings, self.pool, self.telemetry, self.token_logs, responses)
        self.requests = Registry(shared, self.store, self._members)
        self.routers: list[Member] = []
        self.is_draining = False
        self._has_opened = False
        self._addresses: list[str] = []
        self._tasks = Tasks()
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=_RATE_SAMPLES)

    def start(self, api: ApiLayer) -> None:
        self.pool.start(api)
        self._tasks.supervise(self._keep_in_step)
        self._tasks.supervise(self.records.keep_flushing)

    async def close(self) -> None:
        await self._tasks.close()
        await self.pool.close()
        with contextlib.suppress(RedisAway):
            await self.records.flush()
            await self._members.leave(self.id)
        await self.store.close()
        self.telemetry.tracer.close()

    def why_closed(self) -> str | None:
        """Why requests are not taken yet. Once they have been, they wait for workers instead."""
        if self._has_opened:
            return None
        if self.pool.api is None:
            return "the router is loading the model's tokenizer"
        fleet = self.pool.fleet
        workers, needed = len(fleet.usable) + len(fleet.resting), self.settings.min_workers
        if workers < needed:
            refused = "".join(f"; {worker.id} is refused: its {why}" for worker, why in fleet.refusals.items())
            return f"{workers} of {needed} workers are ready{refused}"
        self._has_opened = True
        return None

    def why_unhealthy(self) -> str | None:
        if self.is_draining:
            return "the router is draining"
        return self.why_closed() or (
            None if self.pool.fleet.usable or self.pool.fleet.resting else "no worker is available"
        )

    def as_member(self) -> Member:
        now, telemetry = time.monotonic(), self.telemetry
        then, requests, tokens = self._totals[0] if self._totals else (now, 0, 0)
        seconds = max(now - then, 1.0)
        activity: dict[str, Any] = {
            "active": len(self.requests.live),
            "queued": self.pool.queue.queued,
            "requests_per_second": (telemetry.requests - requests) / seconds,
            "tokens_per_second": (telemetry.output_tokens - tokens) / seconds,
            "prompt_tokens": dict(telemetry.prompt_sources),
            "recoveries": list(telemetry.recoveries),
        }
        return Member(self.id, "router", self.url, os.getpid(), activity)

    async def _keep_in_step(self) -> None:
        while True:
            self.pool.fleet.set_members(self._addresses)
            self._totals.append((time.monotonic(), self.telemetry.requests, self.telemetry.output_tokens))
            with contextlib.suppress(RedisAway):
                await self._members.beat(self.as_member())
                members = await self._members.live()
                self.routers = [member for member in members if member.role == "router"]
                self._addresses = [member.address for member in members if member.role != "router"]
                self.pool.fleet.set_members(self._addresses)
                await self.pool.sync()
                await self.requests.take_cancels()
            await asyncio.sleep(HEARTBEAT_SECONDS)
