"""Moves the cache of conversations that are between two turns off a worker that drains."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton.common.tasks import Tasks
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.membership import Fleet
from baton.router.pool.copies import bare_log, copy_prefix, new_job
from baton.router.pool.loan import borrow
from baton.router.pool.queue import Queue, Ticket
from baton.router.pool.reservation import Reservation
from baton.router.pool.suspects import Body, Suspicion
from baton.scheduling.shares import Tenant
from baton.scheduling.views import Demand
from baton.v1 import types_pb2 as pb

# A router remembers its latest conversations up to this size. Each one counts as at least the second figure.
_MOST_TOKENS, _LEAST_TOKENS = 2 << 20, 1024
_NOBODY = Tenant("idle conversations")


class Conversation(NamedTuple):
    log: pb.TokenLog
    reply: list[int]
    block_hashes: Callable[[int], Sequence[int]]


class _Memory(NamedTuple):
    worker: Connection
    log: bytes
    hashes: Sequence[int]
    tokens: int


class IdleConversations:
    def __init__(self, router_id: str, fleet: Fleet, queue: Queue) -> None:
        self._router_id = router_id
        self._fleet = fleet
        self._queue = queue
        self._tasks = Tasks()
        self._latest: OrderedDict[int, _Memory] = OrderedDict()  # by the hash of the prompt's last block
        self._tokens = 0

    def remember(self, worker: Connection, conversation: Conversation) -> None:
        old, reply, block_hashes = conversation
        view = worker.load.view
        if not (view.can_pin and (hashes := block_hashes(view.block_size))) or old.params.media:
            return
        log = bare_log(old)
        log.prompt_token_ids.extend(reply[:-1])  # the last token has no KV
        self._forget(hashes[-1])
        memory = self._latest[hashes[-1]] = _Memory(worker, log.SerializeToString(), hashes, len(log.prompt_token_ids))
        self._tokens += max(memory.tokens, _LEAST_TOKENS)
        while self._tokens > _MOST_TOKENS:
            self._forget(next(iter(self._latest)))

    def move_from(self, worker: Connection) -> None:
        self._tasks.spawn(self._move_all(worker))

    async def close(self) -> None:
        await self._tasks.close()

    def _forget(self, key: int) -> None:
        if memory := self._latest.pop(key, None):
            self._tokens -= max(memory.tokens, _LEAST_TOKENS)

    async def _move_all(self, worker: Connection) -> None:
        """The newest go first, as the worker may be gone before the last."""
        slot, cached = worker.load.view.slot, self._fleet.directory.cached
        moved: set[int] = set()
        for memory in [each for each in reversed(self._latest.values()) if each.worker is worker]:
            if self._fleet.leaving.get(slot) is not worker:
                return
            last = memory.hashes[-1]
            is_elsewhere = last in moved or any(cached.holds(other, last) for other in self._fleet.usable)
            if cached.holds(slot, last) and not is_elsewhere:
                with contextlib.suppress(WorkerFailure):
                    await self._move(memory)
                moved.update(memory.hashes)

    async def _move(self, memory: _Memory) -> None:
        demand = Demand(memory.tokens, max_tokens=1, leaves=memory.worker.load.view)
        ticket = Ticket(lambda: demand, lambda _: memory.hashes, _NOBODY, 0, False, Suspicion(Body(""), 0))
        try:
            self._queue.enter(ticket)  # and does not wait: requests need the room more
            if not isinstance(reservation := ticket.outcome, Reservation):
                return
            job = new_job(pb.TokenLog.FromString(memory.log), self._router_id)
            if params := await borrow(reservation, job, self._fleet.directory):
                await copy_prefix(reservation.generation, job, params)
        finally:
            self._queue.leave(ticket)
