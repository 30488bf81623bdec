"""Holds requests until a worker has room to decode them, in turn between callers."""

import asyncio
import bisect
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field

from baton.common.errors import RequestError
from baton.common.settings import RouterSettings
from baton.router.fleet import Fleet
from baton.router.link import Link
from baton.router.placement import Demand, Plan, Policy, Snapshot, place
from baton.v1.types_pb2 import Load

_RECOVERING = ""  # the queue of requests that had been admitted before; it goes first


class Placement:
    """A plan, and the load that it holds on its workers until `release`."""

    def __init__(self, plan: Plan, demand: Demand, fleet: Fleet, on_release: Callable[[], None]) -> None:
        self.reason = plan.reason
        self.generation = fleet.usable[plan.generation.slot]
        self.context = fleet.usable[plan.context.slot] if plan.context else None
        self.decode_load = Load(streams=demand.choices, kv_tokens=demand.room(plan.generation.cache))
        room = demand.room(plan.context.cache, decodes=False) if plan.context else 0
        self.prefill_load = Load(prefill_tokens=plan.prefill_tokens, kv_tokens=room)
        self._on_release = on_release
        self._held: list[tuple[Link, Load]] = [
            (self.generation, self.decode_load),
            (self.context or self.generation, self.prefill_load),
        ]
        for link, load in self._held:
            link.load.add(load, 1)

    def prefill_done(self) -> None:
        self._release_down_to(1)

    def release(self) -> None:
        self._release_down_to(0)

    def _release_down_to(self, count: int) -> None:
        while len(self._held) > count:
            link, load = self._held.pop()
            link.load.add(load, -1)
        self._on_release()


@dataclass(eq=False, slots=True)
class Ticket:
    demand: Demand
    block_hashes: Callable[[int], Sequence[int]]
    caller: str
    priority: int
    recovering: bool
    stalled_on: Collection[str] = ()  # workers to use only if no other has room
    outcome: Placement | RequestError | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def queue(self) -> str:
        return _RECOVERING if self.recovering else self.caller


class Admission:
    """Nobody passes the request whose turn it is, so small requests cannot starve a large family."""

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._policy = Policy(settings.disaggregate == "always", settings.first_token_target)
        self._rng = random.Random()
        self._queues: dict[str, list[Ticket]] = {}  # in the order of their turns
        self.queued = 0
        fleet.on_change = self._admit

    @contextlib.asynccontextmanager
    async def admit(self, ticket: Ticket, *, bounded: bool) -> AsyncIterator[Placement]:
        """`bounded` is false for more work of a call that is already in."""
        bisect.insort(self._queues.setdefault(ticket.queue, []), ticket, key=lambda each: each.priority)
        self.queued += 1
        try:
            self._admit()
            if ticket.outcome is None and bounded and self.queued > self._settings.max_queued:
                self._refuse_one(ticket)
            if ticket.outcome is None:
                await self._wait(ticket)
            if not isinstance(ticket.outcome, Placement):
                raise ticket.outcome or RequestError(503, "the request was not admitted")
            yield ticket.outcome
        finally:
            if ticket.outcome is None:
                self._decide(ticket, RequestError(499, "the request left the queue"))
                self._admit()
            elif isinstance(ticket.outcome, Placement):
                ticket.outcome.release()

    async def _wait(self, ticket: Ticket) -> None:
        settings, fleet = self._settings, self._fleet
        began = had_workers = time.monotonic()
        while ticket.outcome is None:
            now = time.monotonic()
            if fleet.usable or fleet.resting:
                had_workers = now
            if now - had_workers >= settings.no_worker_seconds and not fleet.usable:
                raise RequestError(503, f"no worker has been available for {settings.no_worker_seconds:g} s")
            if now - began >= settings.queue_seconds:
                raise RequestError(503, f"no worker had room for {settings.queue_seconds:g} s")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await ticket.decided.wait()

    def _admit(self) -> None:
        while self._queues:
            name = _RECOVERING if _RECOVERING in self._queues else next(iter(self._queues))
            ticket = self._queues[name][0]
            outcome = self._try_place(ticket)
            if outcome is None:
                self._fleet.wake()
                return
            self._decide(ticket, outcome)
            if name in self._queues:
                self._queues[name] = self._queues.pop(name)  # its next turn comes after everyone else's

    def _try_place(self, ticket: Ticket) -> Placement | RequestError | None:
        fleet, demand = self._fleet, ticket.demand
        if not fleet.usable:
            return None
        match, plan = fleet.match(ticket.block_hashes, demand.known_tokens), None
        if ticket.stalled_on:
            others = Snapshot(link.load.view for link in fleet.usable.values() if link.id not in ticket.stalled_on)
            plan = place(demand, match, others, self._policy, self._rng)
        plan = plan or place(demand, match, fleet.snapshot, self._policy, self._rng)
        if plan is None:
            return self._too_large(demand)
        # A lone request on an idle worker is no reason to wake the rest.
        lacks_role = not (fleet.snapshot.context and fleet.snapshot.generation)
        if plan.generation.streams or (lacks_role and self._policy.always_disaggregate):
            fleet.wake()
        return Placement(plan, demand, fleet, self._admit)

    def _too_large(self, demand: Demand) -> RequestError | None:
        snapshot = self._fleet.snapshot
        workers = snapshot.generation or snapshot.context
        if any(demand.could_fit(worker) for worker in workers):
            return None
        largest = max(workers, key=lambda worker: worker.kv_total_tokens)
        return RequestError(
            400,
            f"n={demand.choices} can never fit: it needs {demand.room(largest.cache)} tokens of cache, and a "
            f"worker has {largest.kv_total_tokens}, for at most {largest.max_streams} choices",
            param="n",
        )

    def _refuse_one(self, newcomer: Ticket) -> None:
        """The caller with the longest queue loses its last place, so nobody can fill the queue for the others."""
        own = self._queues[newcomer.queue]
        longest = max((queue for name, queue in self._queues.items() if name != _RECOVERING), key=len)
        loser = (longest if len(longest) > len(own) else own)[-1]
        self._decide(loser, RequestError(429, f"the queue is full: --max-queued is {self._settings.max_queued}"))

    def _decide(self, ticket: Ticket, outcome: Placement | RequestError) -> None:
        queue = self._queues[ticket.queue]
        queue.remove(ticket)
        if not queue:
            del self._queues[ticket.queue]
        self.queued -= 1
        ticket.outcome = outcome
        ticket.decided.set()
