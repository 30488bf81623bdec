"""What one router process holds, and the loop that keeps it in step with Redis."""

import asyncio
import contextlib
import os
import socket
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from baton.common.network import join_address, reachable_host
from baton.common.service_tier import ServiceTier
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.tracing import Tracer
from baton.common.traffic import Traffic
from baton.frontend.interface import ApiLayer
from baton.router.batches.service import Batches
from baton.router.fleet.connections import Connections
from baton.router.metrics import RouterMetrics
from baton.router.pool.pools import LoadApi, Pools
from baton.router.request.caller import Caller
from baton.router.request.recorder import Telemetry
from baton.router.request.registry import Registry
from baton.router.request.request import Shared
from baton.router.request.request_limits import RequestLimits
from baton.state import health
from baton.state.former_keys import FormerKeys
from baton.state.members import HEARTBEAT_SECONDS, Member, Members
from baton.state.quota import Quota
from baton.state.records import Records
from baton.state.responses import Responses
from baton.state.store import RedisAway, Store
from baton.state.token_buckets import TokenBuckets
from baton.state.token_logs import TokenLogs
from baton.state.usage import UsageLedger

_RATE_SAMPLES = 20


class Router:
    def __init__(self, settings: RouterSettings, load_api: LoadApi, process: int = 0) -> None:
        name = settings.id or f"router-{socket.gethostname()}-{settings.port}"
        self.id = f"{name}.{process}" if settings.processes > 1 else name
        address = join_address(reachable_host(settings.host, settings.advertise_host), settings.port)
        self.url = f"{'https' if settings.ssl_certfile else 'http'}://{address}"
        self.settings = settings
        self.store = Store(settings.redis, settings.cluster)
        self.metrics = RouterMetrics()
        self.quota = Quota(self.store, settings.retention_seconds, settings.max_stored_size)
        self._former_keys = FormerKeys(self.store)
        self.records = Records(self.store, self.quota, self.metrics.dropped_records.inc)
        self.token_logs = TokenLogs(self.store, self.quota, self._former_keys)
        self.responses = Responses(self.store, self.quota, self._former_keys)
        self.ledger = UsageLedger(self.store)
        tracer = Tracer("router", settings.otlp_traces_endpoint)
        self.telemetry = Telemetry(self.metrics, self.records, tracer, settings.first_token_target)
        self.pools = Pools(settings, self.store, load_api)
        self.pool = self.pools.first
        self.connections = Connections(self.id, settings, self.pools.fleet_of)
        self._tasks = Tasks()
        self.request_limits = RequestLimits(self.store, self._tasks)
        self._members = Members(self.store)
        buckets = TokenBuckets(self.store)
        shared = Shared(
            self.id,
            settings,
            self.telemetry,
            self.store,
            self.token_logs,
            self.responses,
            buckets,
            self.ledger,
            self._tasks,
        )
        self.requests = Registry(shared, self._members, self._former_keys)
        self.batches = Batches(settings.file_store, settings) if settings.file_store else None
        self.routers: list[Member] = []
        self.is_draining = False
        self.keys_problem: str | None = None  # why the --keys file does not load
        self._has_opened = False
        self._addresses: list[str] = []
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=_RATE_SAMPLES)

    @property
    def queued(self) -> int:
        return sum(pool.queue.queued for pool in self.pools) + self.pools.held_calls(ServiceTier.DEFAULT)

    def start(self, api: ApiLayer) -> None:
        self.pool.start(api)
        self.pools.add_awaited()
        self._tasks.supervise(self._keep_in_step)
        self._tasks.supervise(self.records.keep_flushing)
        self._tasks.supervise(self.ledger.keep_flushing)
        if self.batches:
            self._tasks.supervise(self.batches.keep_sweeping)
        if self.settings.keys:
            self._tasks.supervise(self._former_keys.keep_storing)

    def set_callers(self, callers: Collection[Caller]) -> None:
        """Takes every caller that has a key."""
        is_open = not (self.settings.api_key or self.settings.keys)
        self.quota.callers = max(1, len(callers) + is_open)
        self._former_keys.note(callers)

    async def close(self) -> None:
        await self._tasks.close()
        await self.pools.close()
        await self.connections.close()
        await self.ledger.close()
        with contextlib.suppress(RedisAway):
            await self.records.flush()
            await self._members.leave(self.id)
        await self.store.close()
        self.telemetry.tracer.close()

    def why_closed(self) -> str | None:
        """Says why the router takes no requests yet. Once open, it stays open, and requests wait for workers."""
        if self._has_opened:
            return None
        if self.pool.api is None:
            return "the router is loading the model's tokenizer"
        workers, needed = sum(pool.available_workers for pool in self.pools), self.settings.min_workers
        if workers < needed and not self.pool.is_awaited:
            refusals = [(worker.id, why) for pool in self.pools for worker, why in pool.fleet.refusals.items()]
            refusals += [(f"a worker of {pool.model}", pool.problem) for pool in self.pools if pool.problem]
            refused = "".join(f"; {worker} is refused: its {why}" for worker, why in refusals)
            return f"{workers} of {needed} workers are ready{refused}"
        # Other models' workers must not make a new router ready while it still loads a version of its own model.
        versions = [each for each in (self.pool, *self.pool.siblings) if each.engines and not each.problem]
        if versions and not any(each.is_proven for each in versions):
            return f"the router is loading {versions[0].title}"
        self._has_opened = True
        return None

    def why_unhealthy(self) -> str | None:
        if self.is_draining:
            return "the router is draining"
        can_serve = any(
            pool.available_workers or pool.is_awaited or self.pools.is_updating(pool) for pool in self.pools
        )
        return self.why_closed() or (None if can_serve else "no worker is available")

    def as_member(self) -> Member:
        now, telemetry = time.monotonic(), self.telemetry
        then, requests, tokens = self._totals[0] if self._totals else (now, 0, 0)
        seconds = max(now - then, 1.0)
        activity: dict[str, Any] = {
            "active": len(self.requests.live),
            "queued": self.queued,
            "requests_per_second": (telemetry.requests - requests) / seconds,
            "tokens_per_second": (telemetry.output_tokens - tokens) / seconds,
            "prompt_tokens": dict(telemetry.prompt_sources),
            "evicted_tokens": telemetry.evicted_tokens,
            "recoveries": list(telemetry.recoveries),
            "keys_problem": self.keys_problem,
            "outcomes": {pool.version: pool.outcomes for pool in self.pools if pool.siblings},
        }
        return Member(self.id, "router", self.url, os.getpid(), activity)

    async def _check_room(self) -> None:
        try:
            self.quota.maxmemory = (await health.probe(self.store)).limit
        except RedisAway:
            if not self.store.is_up:  # a Redis that is only full can still list the members
                raise

    async def _keep_in_step(self) -> None:
        listed: list[str] = []
        while True:
            if self.settings.workers_file:
                with contextlib.suppress(OSError, UnicodeError):  # the last list stands
                    listed = Path(self.settings.workers_file).read_text("utf-8-sig").split()  # noqa: ASYNC240
            if self.settings.traffic_file:
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    text = Path(self.settings.traffic_file).read_bytes()  # noqa: ASYNC240
                    self.pools.traffic = msgspec.json.decode(text, type=Traffic)
            self.connections.set_members([*listed, *self._addresses])
            self.pools.follow_versions()
            self._totals.append((time.monotonic(), self.telemetry.requests, self.telemetry.output_tokens))
            for request in self.requests.live.values():  # so that a killed router loses little of a long stream
                request.count_usage()
            with contextlib.suppress(RedisAway):
                await self._check_room()
                await self._members.beat(self.as_member())
                members = await self._members.live()
                self.routers = [member for member in members if member.role == "router"]
                self._addresses = [member.address for member in members if member.role != "router"]
                self.connections.set_members([*listed, *self._addresses])
                await self.pools.sync()
                await self.requests.take_cancels()
            await asyncio.sleep(HEARTBEAT_SECONDS)
