"""What one router process holds, and the loop that keeps it in step with Redis."""

import asyncio
import contextlib
import functools
import os
import re
import socket
import time
from collections import deque
from typing import Any

from baton.common.errors import RequestError
from baton.common.network import join_address, reachable_host
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.tracing import Tracer
from baton.engine.interface import ApiLayer
from baton.router.account import Books
from baton.router.adapters import Adapters
from baton.router.exchange import Caller, Exchange
from baton.router.fleet import Fleet
from baton.router.flow import Flow
from baton.router.metrics import RouterMetrics
from baton.router.suspects import Suspects
from baton.state.members import HEARTBEAT_SECONDS, Member, Members
from baton.state.quarantine import Quarantine
from baton.state.records import FINAL_STATES, Record, Records
from baton.state.responses import Responses
from baton.state.store import RedisAway, Store
from baton.state.token_logs import TokenLogs

_REQUEST_ID = re.compile(r"req_[0-9a-f]{24}")
_RATE_SAMPLES = 20
CANCELLED = "the request was cancelled"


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
        self.responses = Responses(self.store, settings.retention_seconds)
        tracer = Tracer("router", settings.otlp_traces_endpoint)
        self.books = Books(self.metrics, self.records, tracer, settings.first_token_target)
        self.fleet = Fleet(self.id, settings)
        self._quarantine = Quarantine(self.store, settings.retention_seconds)
        self.flow = Flow(self.fleet, settings, Suspects(settings.max_crashes, self._quarantine))
        self.exchanges: dict[str, Exchange] = {}  # the live ones that have a record
        self.routers: list[Member] = []
        self.api: ApiLayer | None = None
        self.adapters: Adapters | None = None
        self.is_draining = False
        self._has_opened = False
        self._members = Members(self.store)
        self._addresses: list[str] = []
        self._tasks = Tasks()
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=_RATE_SAMPLES)

    def start(self, api: ApiLayer) -> None:
        self.api = api
        self.fleet.expected = api.fingerprint
        self.adapters = Adapters(api, self.fleet, self.store)
        self._tasks.supervise(functools.partial(self._keep_in_step, self.adapters))
        self._tasks.supervise(self.records.keep_flushing)

    async def close(self) -> None:
        await self._tasks.close()
        await self.fleet.close()
        with contextlib.suppress(RedisAway):
            await self.records.flush()
            await self._members.leave(self.id)
        await self.store.close()
        self.books.tracer.close()

    def why_closed(self) -> str | None:
        """Why requests are not taken yet. Once they have been, they wait for workers instead."""
        if self._has_opened:
            return None
        if self.api is None:
            return "the router is loading the model's tokenizer"
        workers, needed = len(self.fleet.usable) + len(self.fleet.resting), self.settings.min_workers
        if workers < needed:
            refused = "".join(f"; {link.id} is refused: its {why}" for link, why in self.fleet.refusals.items())
            return f"{workers} of {needed} workers are ready{refused}"
        self._has_opened = True
        return None

    def why_unhealthy(self) -> str | None:
        if self.is_draining:
            return "the router is draining"
        return self.why_closed() or (None if self.fleet.usable or self.fleet.resting else "no worker is available")

    def as_member(self) -> Member:
        now, books = time.monotonic(), self.books
        then, requests, tokens = self._totals[0] if self._totals else (now, 0, 0)
        seconds = max(now - then, 1.0)
        activity: dict[str, Any] = {
            "active": len(self.exchanges),
            "queued": self.flow.admission.queued,
            "requests_per_second": (books.requests - requests) / seconds,
            "tokens_per_second": (books.output_tokens - tokens) / seconds,
            "recoveries": list(books.recoveries),
        }
        return Member(self.id, "router", self.url, os.getpid(), activity)

    async def find_record(self, request_id: str, caller: Caller) -> Record:
        """By Baton's id, the one in the reply's body, or the client's own."""
        record = await self._visible_record(request_id, caller)
        if record is None and self.store.is_configured:
            found = await self.records.index.find(request_id, None if caller.sees_all else caller.name)
            record = await self._visible_record(found, caller) if found else None
        if record is None:
            raise RequestError(404, "no request has this id, or its record has expired")
        if record.id not in self.exchanges and record.state not in FINAL_STATES and not await self._has_owner(record):
            record.state, record.error = "failed", "its router died"
        return record

    async def cancel(self, request_id: str, caller: Caller) -> None:
        record = await self.find_record(request_id, caller)
        if exchange := self.exchanges.get(record.id):
            exchange.end(RequestError(499, CANCELLED))
        elif record.state not in FINAL_STATES:
            await self.records.ask_cancel(record)

    async def _visible_record(self, request_id: str, caller: Caller) -> Record | None:
        live, record = self.exchanges.get(request_id), None
        if live and live.account and live.account.record.state not in FINAL_STATES:
            record = live.account.record
        elif _REQUEST_ID.fullmatch(request_id):
            record = await self.records.load(request_id)
        return record if record and (caller.sees_all or record.caller == caller.name) else None

    async def _has_owner(self, record: Record) -> bool:
        return record.router != self.id and any(member.id == record.router for member in await self._members.live())

    async def _keep_in_step(self, adapters: Adapters) -> None:
        while True:
            self.fleet.set_members(self._addresses)
            self._totals.append((time.monotonic(), self.books.requests, self.books.output_tokens))
            with contextlib.suppress(RedisAway):
                await self._members.beat(self.as_member())
                members = await self._members.live()
                self.routers = [member for member in members if member.role == "router"]
                self._addresses = [member.address for member in members if member.role != "router"]
                self.fleet.set_members(self._addresses)
                await adapters.sync()
                await self._quarantine.sync()
                for request_id in await self.records.take_cancels(self.id) if self.exchanges else ():
                    if exchange := self.exchanges.get(request_id):
                        exchange.end(RequestError(499, CANCELLED))
            await asyncio.sleep(HEARTBEAT_SECONDS)
