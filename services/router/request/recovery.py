"""Carries out the table of failures for one sequence."""

from typing import assert_never

from baton.common.errors import RequestError
from baton.router.fleet.failure import Against, Next, WorkerFailure
from baton.router.pool.pool import Pool
from baton.router.pool.suspects import Suspicion
from baton.router.request.attempt import Attempt
from baton.router.request.sequence import Sequence

# A sequence is going well once each of its choices has got this far since its last failure.
_PROGRESS_TOKENS = 16
_HANDOFF_ATTEMPTS = 2


class Recovery:
    """What a sequence's failures so far mean for its next attempt."""

    def __init__(self, pool: Pool, sequence: Sequence, suspicion: Suspicion, max_retries: int) -> None:
        self.suspicion = suspicion
        self.avoided: set[str] = set()
        self._pool = pool
        self._sequence = sequence
        self._max_retries = max_retries
        self._failures = self._bad_transfers = self._last_attempt_tokens = 0
        self._tokens_at_failure = sequence.output_tokens
        self._choices = len(sequence.open_choices)  # how many run at once

    @property
    def may_transfer(self) -> bool:
        return self._bad_transfers < _HANDOFF_ATTEMPTS

    @property
    def may_fetch(self) -> bool:
        return not self._bad_transfers

    @property
    def start_tokens(self) -> int:
        """How many tokens a trial must last. After a second death, it must get further than the attempt that died."""
        return self._last_attempt_tokens if len(self.suspicion.own_deaths) > 1 else 0

    def forgive_if_going_well(self) -> None:
        choices = min(self._choices, len(self._sequence.open_choices))
        if self._sequence.output_tokens - self._tokens_at_failure >= _PROGRESS_TOKENS * choices:
            self._failures = 0
            self.suspicion.clear()

    def handle(self, failure: WorkerFailure, attempt: Attempt) -> None:
        """Raises RequestError when the request may not try again."""
        rule, fleet, reservation = failure.rule, self._pool.fleet, attempt.reservation
        match rule.next:
            case Next.ERROR:
                raise RequestError(rule.status, str(failure))
            case Next.ELSEWHERE:
                for worker in reservation.workers:
                    if worker.id == failure.worker:
                        fleet.pause(worker)
            case Next.COMPUTE:
                self._bad_transfers += 1
            case _:
                assert_never(rule.next)
        self._sequence.recorder.note_failure(failure)
        self._choices = reservation.demand.choices
        self.forgive_if_going_well()
        match rule.against:
            case Against.NOBODY:
                return
            case Against.WORKER:
                self.avoided.add(failure.worker)
            case Against.PAIR:
                fleet.count_transfer_fault(attempt.ends_of_transfer)
            case Against.REQUESTS:
                engine = reservation.engines[failure.worker]
                for worker in [each for each in fleet.usable.values() if each.engine_name == engine]:
                    fleet.pause(worker)  # the other ranks of its group
                self._pool.suspects.count_death(reservation.presence, engine)
            case _:
                assert_never(rule.against)
        self._last_attempt_tokens = self._sequence.output_tokens - self._tokens_at_failure
        self._tokens_at_failure = self._sequence.output_tokens
        self._failures += 1
        if self._failures > self._max_retries:
            raise RequestError(rule.status, f"gave up after {self._failures} attempts; {failure}")
