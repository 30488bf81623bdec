"""The request flow: admit, place, prefill, verify, finish or hand off, stream, recover."""

import asyncio
import contextlib
import math
from typing import NamedTuple

from baton.common.settings import RouterSettings
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import RULES, WorkerFailure
from baton.router.fleet.job import Job, Sink
from baton.router.fleet.verify import checked_results, verified_params
from baton.router.pool.loan import borrow
from baton.router.pool.pool import Pool
from baton.router.pool.queue import Ticket
from baton.router.pool.reservation import Reservation
from baton.router.pool.suspects import Suspicion
from baton.router.request.recovery import Recovery
from baton.router.request.sequence import Sequence
from baton.scheduling.shares import Tenant
from baton.scheduling.views import WorkerView
from baton.v1.generation_pb2 import Start
from baton.v1.types_pb2 import FAILURE_CODE_CROWDED, DisaggregatedParams, Output


class Family(NamedTuple):
    """What the sequences of one request share."""

    tenant: Tenant
    body_digest: str
    turn: asyncio.Lock  # they join the queue one at a time, so that a batch cannot fill it

    @classmethod
    def of(cls, tenant: Tenant, body_digest: str) -> "Family":
        return cls(tenant, body_digest, asyncio.Lock())


class Dispatch:
    """One sequence's way through the fleet: a job for each group of choices, and one more for each failure or move."""

    def __init__(self, pool: Pool, settings: RouterSettings, sequence: Sequence, family: Family) -> None:
        self._pool = pool
        self._sequence = sequence
        self._tenant, body_digest, self._turn = family
        suspicion = Suspicion(pool.suspects.body(self._tenant.name, body_digest), sequence.position)
        self._recovery = Recovery(pool, sequence, suspicion, settings.max_retries)
        self._next_ticket: Ticket | None = None  # of a job that is about to move
        self._next_prefix: DisaggregatedParams | None = None

    async def serve(self) -> None:
        """Returns when every choice has ended. Cancelling it frees all that the sequence holds."""
        sequence, queue, recovering = self._sequence, self._pool.queue, False
        earlier_tokens = sequence.new_tokens
        try:
            while not sequence.is_finished:
                ticket, self._next_ticket = self._next_ticket or self._ticket(recovering), None
                is_new = not (ticket.recovering or sequence.position or sequence.output_tokens)
                try:
                    async with contextlib.nullcontext() if ticket.recovering else self._turn:
                        reservation = await queue.admit(ticket, bounded=is_new)
                    sequence.note_placement(reservation)
                    recovering = not await self._attempt(reservation)
                finally:
                    queue.leave(ticket)
        finally:
            queue.shares.charge(self._tenant, sequence.new_tokens - earlier_tokens)
            if self._next_ticket:
                queue.leave(self._next_ticket)

    async def _attempt(self, reservation: Reservation) -> bool:
        prefix, self._next_prefix = self._next_prefix, None
        try:
            if reservation.start.is_suspect:
                # Workers that died together, or a cut network, must not count against the request again.
                for worker in reservation.workers:
                    await worker.confirm_alive()
            prefix = prefix or await self._borrow(reservation)
            if reservation.context:
                await self._hand_off(reservation, reservation.context, prefix)
            else:
                await self._serve_whole(reservation, prefix)
        except WorkerFailure as failure:
            self._recovery.handle(failure, reservation)
            return False
        return True

    async def _hand_off(
        self, reservation: Reservation, context: Connection, prefix: DisaggregatedParams | None
    ) -> None:
        sequence, generation, group = self._sequence, reservation.generation, self._group(reservation)
        job, sink = sequence.job(group, reservation.prefill_load), self._sink(reservation)
        with contextlib.ExitStack() as held:
            mark_read = held.enter_context(context.handle(job.job_id))
            sequence.recorder.enter("prefilling", context.id)
            reply = await context.prefill(job, prefix)
            results = checked_results(reply, job, context.id)
            reservation.prefill_done()
            if sum(sequence.accept(result, result.token_ids[:]) for result in results) == len(group):
                return
            context.require_connection()
            generation.require_connection()
            params = verified_params(reply, job, context.id, context.report.info, generation.report.info)
            params.worker_address = context.address
            sequence.recorder.enter("transferring", generation.id)

            def handed_off(job: Job) -> None:
                mark_read()
                for worker in reservation.workers:
                    worker.load.clear_handoff_faults()
                sequence.recorder.enter("generating", generation.id)

            start = Start(job=sequence.job(group, reservation.decode_load), disaggregated_params=params)
            decoding = held.enter_context(generation.generate(start, sink, handed_off, self._find_room))
            del job, start, reply, results, params  # copies of the prompt, which a long stream should not keep
            await self._stream(decoding, generation)

    async def _serve_whole(self, reservation: Reservation, prefix: DisaggregatedParams | None) -> None:
        sequence, worker = self._sequence, reservation.generation
        sequence.recorder.enter("prefilling", worker.id)

        def prefilled(job: Job) -> None:
            reservation.prefill_done()
            if prefix and reservation.source:
                reservation.source.load.clear_handoff_faults()
                worker.load.clear_handoff_faults()
            sequence.recorder.enter("generating", worker.id)

        loads = reservation.decode_load, reservation.prefill_load
        start = Start(job=sequence.job(self._group(reservation), *loads), disaggregated_params=prefix)
        with worker.generate(start, self._sink(reservation), prefilled, self._find_room) as job:
            del start
            await self._stream(job, worker)

    def _sink(self, reservation: Reservation) -> Sink:
        """A suspect's start lasts through a decode step at least. Others pay nothing for watching that."""
        sequence = self._sequence
        if not reservation.start.is_suspect:
            return sequence.accept
        mark: float = sequence.output_tokens + max(reservation.demand.choices, self._recovery.start_tokens)

        def accept(output: Output, tokens: list[int]) -> bool:
            nonlocal mark
            has_ended = sequence.accept(output, tokens)
            if sequence.output_tokens > mark:
                mark = math.inf
                reservation.start_done()
            return has_ended

        return accept

    async def _stream(self, job: Job, worker: Connection) -> None:
        """A job that moves goes on where it is until another worker has room for it, and its KV is pinned."""
        if await job.wait():
            return
        assert self._next_ticket, "only its ticket wakes a job"
        if isinstance(reservation := self._next_ticket.outcome, Reservation):
            self._next_prefix = await self._borrow(reservation, job.id)
        job.fail(job.reason_to_leave, RULES[job.reason_to_leave].what)
        await job.wait()
        self._next_prefix = None  # it has ended by itself meanwhile

    def _find_room(self, job: Job, worker: WorkerView) -> None:
        if self._next_ticket:
            return
        ticket = self._next_ticket = self._ticket(recovering=True, leaves=worker)
        self._pool.queue.enter(ticket)
        if ticket.outcome:
            job.wake()
        elif job.reason_to_leave == FAILURE_CODE_CROWDED:  # waiting for room would hold up the queue
            self._next_ticket = None
            self._pool.queue.leave(ticket)
        else:
            ticket.on_decided = job.wake

    async def _borrow(self, reservation: Reservation, running_job_id: str = "") -> DisaggregatedParams | None:
        if reservation.source is None:
            return None
        job = self._sequence.job(self._group(reservation)[:1])
        return await borrow(reservation, job, self._pool.fleet.directory, running_job_id) if job.log.choices else None

    def _group(self, reservation: Reservation) -> list[int]:
        return self._sequence.open_choices[: reservation.demand.choices]

    def _ticket(self, recovering: bool, leaves: WorkerView | None = None) -> Ticket:
        sequence, recovery = self._sequence, self._recovery
        recovery.forgive_if_going_well()
        return Ticket(
            lambda: sequence.demand(may_transfer=recovery.may_transfer, may_fetch=recovery.may_fetch, leaves=leaves),
            sequence.block_hashes,
            self._tenant,
            sequence.priority,
            recovering,
            recovery.suspicion,
            recovery.avoided,
        )
