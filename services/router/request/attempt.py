"""One placement of a sequence: its status, and all that it holds."""

from enum import Enum, auto

from baton.router.fleet.connection import Connection
from baton.router.fleet.pin import Pin
from baton.router.pool.queue import Queue, Ticket
from baton.router.pool.reservation import Reservation


class AttemptStatus(Enum):
    QUEUED = auto()
    PLACED = auto()  # it has room, and may be pinning a prefix
    PREFILLING = auto()
    PREFILLED = auto()
    TRANSFERRING = auto()  # the generation worker fetches what the context worker has pinned
    GENERATING = auto()
    CLOSED = auto()


TRANSITIONS: dict[AttemptStatus, set[AttemptStatus]] = {
    AttemptStatus.QUEUED: {AttemptStatus.PLACED, AttemptStatus.CLOSED},
    AttemptStatus.PLACED: {AttemptStatus.PREFILLING, AttemptStatus.CLOSED},
    AttemptStatus.PREFILLING: {AttemptStatus.PREFILLED, AttemptStatus.CLOSED},
    AttemptStatus.PREFILLED: {AttemptStatus.TRANSFERRING, AttemptStatus.GENERATING, AttemptStatus.CLOSED},
    AttemptStatus.TRANSFERRING: {AttemptStatus.GENERATING, AttemptStatus.CLOSED},
    AttemptStatus.GENERATING: {AttemptStatus.CLOSED},
    AttemptStatus.CLOSED: set(),
}
_BEFORE_FIRST_TOKEN = AttemptStatus.QUEUED, AttemptStatus.PLACED, AttemptStatus.PREFILLING


class Attempt:
    """The one owner of a place in the queue, of the reservation that it leads to, and of its pins."""

    def __init__(self, queue: Queue, ticket: Ticket) -> None:
        self.ticket = ticket
        self.status = AttemptStatus.QUEUED
        self.prefix: Pin | None = None  # cached blocks of another worker, for the prefill to start from
        self.hand_off: Pin | None = None  # the blocks of the context worker's prefill
        self._queue = queue

    @property
    def reservation(self) -> Reservation:
        assert isinstance(self.ticket.outcome, Reservation), "the attempt has not been placed"
        return self.ticket.outcome

    @property
    def ends_of_transfer(self) -> list[Connection]:
        """The workers to blame if a transfer fails now."""
        if self.prefix and self.status is AttemptStatus.PREFILLING:
            return [self.prefix.holder, self.prefix.reader]
        return self.reservation.workers

    def enter(self, status: AttemptStatus) -> None:
        if status not in TRANSITIONS[self.status]:
            raise RuntimeError(f"{self.status} cannot become {status}")
        self.status = status

    def end_prefill(self) -> None:
        self.enter(AttemptStatus.PREFILLED)
        if self.prefix:
            self.prefix.mark_fetched()
        self.reservation.presence.note_prefilled()
        self.reservation.release_prefill()
        self._queue.advance()

    def close(self) -> None:
        holds_prefill = self.status in _BEFORE_FIRST_TOKEN
        self.enter(AttemptStatus.CLOSED)
        for pin in filter(None, (self.prefix, self.hand_off)):
            pin.close()
        # The queue may have placed it since its task last ran, so a queued one can have a reservation too.
        if isinstance(reservation := self.ticket.outcome, Reservation):
            reservation.presence.leave()
            if holds_prefill:
                reservation.release_prefill()
            reservation.release_decode()
        self._queue.leave(self.ticket)
