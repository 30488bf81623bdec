"""Holds requests until a worker has room to decode them, and shares the work among callers by tokens."""

import asyncio
import bisect
import itertools
import math
import operator
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from baton.common.errors import RequestError
from baton.common.settings import RouterSettings
from baton.common.tasks import wait_at_most
from baton.router.fleet.connection import Connection
from baton.router.fleet.membership import Fleet
from baton.router.pool.reservation import Reservation
from baton.router.pool.suspects import Body, Suspects, Suspicion
from baton.scheduling.cost import MAX_SLICE_SECONDS
from baton.scheduling.holdings import Holdings
from baton.scheduling.placement import Plan, first_group, place
from baton.scheduling.shares import Shares, Tenant
from baton.scheduling.views import Demand, Policy, Snapshot

K = TypeVar("K")
_RECOVERING = ""  # the queue of requests that had been admitted before; it goes first
_MOST_RETRY_SECONDS = 60
_RANK = operator.attrgetter("rank")
_Group = tuple[str, Body | None]  # a queue, and the body whose tickets it holds back; None for all that need a trial


@dataclass(eq=False, slots=True)
class Ticket:
    demand: Callable[[], Demand]
    block_hashes: Callable[[int], Sequence[int]]
    tenant: Tenant
    priority: int
    recovering: bool
    suspicion: Suspicion
    avoided: Collection[str] = ()  # workers to use only if no other has room
    on_decided: Callable[[], None] = lambda: None
    entered_at: float | None = None
    rank: tuple[int, int] = (0, 0)  # in its queue, the lowest first
    held_in: _Group | None = None
    outcome: Reservation | RequestError | None = None

    @property
    def queue(self) -> str:
        return _RECOVERING if self.recovering else self.tenant.name

    @property
    def group(self) -> _Group:
        """A death can leave hundreds of bodies in need of a trial. As one group, they cost one placement at a time."""
        return self.queue, None if self.suspicion.needs_trial else self.suspicion.body


class Queue:
    """Nobody passes the request whose turn it is, so small requests cannot starve a large one."""

    def __init__(self, fleet: Fleet, settings: RouterSettings, suspects: Suspects) -> None:
        self._fleet = fleet
        self._settings = settings
        self._suspects = suspects
        self._policy = Policy(settings.disaggregate == "always", settings.first_token_target)
        self._most_wait_seconds = settings.queue_seconds
        self.on_empty: Callable[[], None] = lambda: None  # called whenever `advance` leaves nothing waiting
        self._rng = random.Random()
        self.shares = Shares()
        self._queues: dict[str, list[Ticket]] = {}
        self._turn: str | None = None  # the queue whose first ticket waits for room
        # Tickets that `suspects` does not let start yet. Others may pass them, since they do not wait for room.
        self._held_back: dict[_Group, list[Ticket]] = {}
        self._arrivals = itertools.count()
        self.queued = 0
        self.last_entered_at = -math.inf
        self.awaits_workers = False  # an autoscaler starts them, so a request waits although there is none

    async def admit(self, ticket: Ticket, *, bounded: bool) -> None:
        """Waits for room. Always call `leave` afterwards. --max-queued applies only if `bounded`, as for a new call."""
        self.enter(ticket)
        if ticket.outcome is None and bounded and self.queued > self._settings.max_queued:
            self._refuse_one(ticket)
        if ticket.outcome is None:
            await self._wait(ticket)
        if isinstance(ticket.outcome, RequestError):
            raise ticket.outcome

    def enter(self, ticket: Ticket) -> None:
        """Takes a place in the queue ahead of `admit`."""
        if ticket.entered_at is None:
            ticket.entered_at = self.last_entered_at = time.monotonic()
            # Callers share the recovering queue, and a priority counts only among one caller's requests.
            ticket.rank = (0 if ticket.recovering else ticket.priority, next(self._arrivals))
            self._enqueue(ticket)
            self.queued += 1
            self.advance()

    def leave(self, ticket: Ticket) -> None:
        """Call it once the ticket's reservation, if it has one, is released."""
        if ticket.outcome is None and ticket.entered_at is not None:
            self._decide(ticket, RequestError(499, "the request left the queue"))
        self.advance()

    async def _wait(self, ticket: Ticket) -> None:
        settings, fleet, decided = self._settings, self._fleet, asyncio.Event()
        ticket.on_decided = decided.set
        began = had_workers = time.monotonic()
        while ticket.outcome is None:
            now = time.monotonic()
            if fleet.usable or fleet.resting or self.awaits_workers:
                had_workers = now
            if now - had_workers >= settings.no_worker_seconds and not fleet.usable:
                raise RequestError(503, f"no worker has been available for {settings.no_worker_seconds:g} s")
            if now - began >= self._most_wait_seconds:
                raise RequestError(503, f"no worker had room for {self._most_wait_seconds:g} s")
            await wait_at_most(decided, 0.5)

    def advance(self) -> None:
        """Places whatever has room now."""
        for group in list(self._held_back):
            self._bring_back_first(group)
        while self._queues:
            if self._turn not in self._queues and _RECOVERING not in self._queues:
                self._turn = self.shares.next(self._queues, self._has_backlog)
            name = _RECOVERING if _RECOVERING in self._queues else self._turn
            if name is None or not self._try(ticket := self._queues[name][0]):
                self._fleet.wake()
                return
            if name == self._turn:
                self._turn = None
            if ticket.outcome is None:
                self._unqueue(ticket)
                ticket.held_in = ticket.group
                bisect.insort(self._held_back.setdefault(ticket.held_in, []), ticket, key=_RANK)
            else:
                self._bring_back_first(ticket.group)
        if not self.queued:
            self.on_empty()

    def _bring_back_first(self, group: _Group) -> None:
        """Returns a group's first ticket to its queue. The rest wait until that one has started."""
        if held := self._held_back.get(group):
            self._unqueue(ticket := held[0])
            ticket.held_in = None
            self._enqueue(ticket)

    def _has_backlog(self) -> bool:
        """Whether every worker has prefill for more than its next step."""
        fleet = self._fleet.snapshot
        prefillers = fleet.context if self._policy.always_disaggregate and fleet.context else fleet.workers
        return all(each.cost.prefill_seconds(each.prefill_tokens) > MAX_SLICE_SECONDS for each in prefillers)

    def _try(self, ticket: Ticket) -> bool:
        """Returns false for lack of room. Otherwise the ticket is decided, unless `suspects` holds it back."""
        fleet, suspects, suspicion = self._fleet, self._suspects, ticket.suspicion
        if refusal := suspects.refusal(suspicion.body):
            self._decide(ticket, refusal)
            return True
        if not fleet.usable:
            return False
        demand = first_group(ticket.demand(), fleet.snapshot, self._policy)
        hashes = ticket.block_hashes(fleet.snapshot.usual_cache.block_size)
        holdings = fleet.look_up(hashes, demand.known_tokens, is_flex=demand.is_flex)
        if (plan := self._plan(ticket, demand, holdings)) is None:
            return False
        if not suspects.may_start(suspicion, self._engines(plan)):
            if not demand.is_flex:
                suspects.send_flex_back(suspicion, self._engines(plan))
            # Copies of a call would crowd the few workers that they may start on, so they wait for the first.
            if plan.context or suspicion.waits_for_copy:
                return True
            plan = self._plan_among(
                lambda worker: suspects.may_start(suspicion, [worker.engine_name]), demand, holdings
            )
            if plan is None:
                return True
        # A lone request on an idle worker is no reason to wake the rest.
        lacks_role = not (fleet.snapshot.context and fleet.snapshot.generation)
        if plan.generation.streams or (lacks_role and self._policy.always_disaggregate):
            fleet.wake()
        presence = suspects.add(suspicion, self._engines(plan))
        on_prefill_end = None if ticket.recovering else self.shares.begin(ticket.tenant, plan.prefill_tokens)
        self._decide(ticket, Reservation(plan, demand, hashes, fleet, presence, on_prefill_end))
        return True

    def _plan(self, ticket: Ticket, demand: Demand, holdings: Holdings) -> Plan | None:
        on_trial = self._suspects.to_avoid(ticket.suspicion)

        def is_preferred(worker: Connection) -> bool:
            return worker.engine_name not in on_trial and worker.id not in ticket.avoided

        plan = self._plan_among(is_preferred, demand, holdings) if ticket.avoided or on_trial else None
        return plan or self._place(demand, holdings, self._fleet.snapshot)

    def _plan_among(self, is_allowed: Callable[[Connection], bool], demand: Demand, holdings: Holdings) -> Plan | None:
        views = [worker.load.view for worker in filter(is_allowed, self._fleet.usable.values())]
        return self._place(demand, holdings, Snapshot(views, self._fleet.snapshot.holders.values()))

    def _place(self, demand: Demand, holdings: Holdings, fleet: Snapshot) -> Plan | None:
        return place(demand, holdings, fleet, self._policy, self._rng)

    def _engines(self, plan: Plan) -> list[str]:
        """Returns the names of the plan's engines, with the prefiller's first."""
        views = (plan.context, plan.generation)
        return [self._fleet.usable[view.slot].engine_name for view in views if view]

    def _refuse_one(self, newcomer: Ticket) -> None:
        """The caller with the longest queue loses its last place, so nobody can fill the queue for the others."""
        parts: defaultdict[str, list[list[Ticket]]] = defaultdict(list)
        for part in itertools.chain(self._queues.values(), self._held_back.values()):
            if part[0].queue != _RECOVERING:
                parts[part[0].queue].append(part)
        longest = parts[max(parts, key=lambda name: (sum(map(len, parts[name])), name == newcomer.queue))]
        first, loser = min((part[0] for part in longest), key=_RANK), max((part[-1] for part in longest), key=_RANK)
        # The wait so far is the best guess at the wait to come.
        now = time.monotonic()
        wait = min(max(1.0, now - (first.entered_at or now)), _MOST_RETRY_SECONDS)
        message = f"the queue is full: --max-queued is {self._settings.max_queued}"
        self._decide(loser, RequestError(429, message, retry_after=wait))

    def _decide(self, ticket: Ticket, outcome: Reservation | RequestError) -> None:
        self._unqueue(ticket)
        self.queued -= 1
        ticket.outcome = outcome
        ticket.on_decided()

    def _enqueue(self, ticket: Ticket) -> None:
        if ticket.queue not in self._queues and not ticket.recovering:
            self.shares.join(ticket.tenant)
        bisect.insort(self._queues.setdefault(ticket.queue, []), ticket, key=_RANK)

    def _unqueue(self, ticket: Ticket) -> None:
        if ticket.held_in:
            _remove(ticket, self._held_back, ticket.held_in)
        else:
            _remove(ticket, self._queues, ticket.queue)


def _remove(ticket: Ticket, lists: dict[K, list[Ticket]], key: K) -> None:
    lists[key].remove(ticket)
    if not lists[key]:
        del lists[key]
