"""The request flow: admit, place, prefill, verify, finish or hand off, stream, recover."""

import contextlib

from baton.common.settings import RouterSettings
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import Retries, WorkerFailure
from baton.router.fleet.job import Job
from baton.router.fleet.verify import checked_results, verified_params
from baton.router.pool.pool import Pool
from baton.router.pool.queue import Reservation, Ticket
from baton.router.pool.suspects import Suspicion
from baton.router.request.sequence import Sequence
from baton.v1.generation_pb2 import Start
from baton.v1.types_pb2 import FAILURE_CODE_DRAINED


class Dispatch:
    """One sequence's way through the fleet: a job for each group of choices, and one more for each failure."""

    def __init__(
        self, pool: Pool, settings: RouterSettings, sequence: Sequence, caller: str, suspicion: Suspicion
    ) -> None:
        self._pool = pool
        self._sequence = sequence
        self._caller = caller
        self._suspicion = suspicion
        self._retries = Retries(settings.max_retries)
        self._early_ticket: Ticket | None = None

    async def serve(self) -> None:
        """Returns when every choice has ended. Cancelling it frees all that the sequence holds."""
        sequence, queue, recovering = self._sequence, self._pool.queue, False
        try:
            while not sequence.is_finished:
                ticket, self._early_ticket = self._early_ticket or self._ticket(recovering), None
                is_new = not (ticket.recovering or sequence.position or sequence.output_tokens)
                async with queue.admit(ticket, bounded=is_new) as reservation:
                    sequence.recorder.note_placement(reservation)
                    recovering = not await self._attempt(reservation)
            self._pool.suspects.shared(self._suspicion).clear(sequence)
        finally:
            if self._early_ticket:
                queue.leave(self._early_ticket)

    def _ticket(self, recovering: bool) -> Ticket:
        sequence, retries = self._sequence, self._retries
        return Ticket(
            lambda: sequence.demand(may_transfer=retries.may_transfer),
            sequence.block_hashes,
            self._caller,
            sequence.priority,
            recovering,
            self._suspicion,
            retries.avoided,
        )

    async def _attempt(self, reservation: Reservation) -> bool:
        group = self._sequence.open_choices[: reservation.demand.choices]
        try:
            if self._pool.suspects.shared(self._suspicion).crashes:
                # Workers that died together, or a cut network, must not count against the request again.
                for worker in reservation.workers:
                    await worker.confirm_alive()
            if reservation.context:
                await self._hand_off(reservation, reservation.context, group)
            else:
                await self._serve_whole(reservation, group)
        except WorkerFailure as failure:
            self._count(reservation, failure)
            return False
        return True

    async def _hand_off(self, reservation: Reservation, context: Connection, group: list[int]) -> None:
        sequence, generation = self._sequence, reservation.generation
        job = sequence.job(group, reservation.prefill_load)
        with contextlib.ExitStack() as held:
            mark_read = held.enter_context(context.handle(job.job_id))
            sequence.recorder.enter("prefilling", context.id)
            reply = await context.prefill(job)
            results = checked_results(reply, job, context.id)
            reservation.prefill_done()
            if sum(map(sequence.accept, results)) == len(group):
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
            decoding = held.enter_context(generation.generate(start, sequence.accept, handed_off, self._find_room))
            del job, start, reply, results, params  # copies of the prompt, which a long stream should not keep
            await decoding.end()

    async def _serve_whole(self, reservation: Reservation, group: list[int]) -> None:
        sequence, worker = self._sequence, reservation.generation
        sequence.recorder.enter("prefilling", worker.id)

        def prefilled(job: Job) -> None:
            reservation.prefill_done()
            sequence.recorder.enter("generating", worker.id)

        loads = reservation.decode_load, reservation.prefill_load
        with worker.generate(
            Start(job=sequence.job(group, *loads)), sequence.accept, prefilled, self._find_room
        ) as job:
            await job.end()

    def _find_room(self, job: Job) -> None:
        """A job goes on where it is until another worker has room for it."""
        self._early_ticket = ticket = self._ticket(recovering=True)
        ticket.on_decided = lambda: job.fail(FAILURE_CODE_DRAINED, "it is draining")
        self._pool.queue.enter(ticket)

    def _count(self, reservation: Reservation, failure: WorkerFailure) -> None:
        """Raises RequestError when the request may not try again."""
        sequence, suspects = self._sequence, self._pool.suspects
        self._pool.fleet.blame(reservation.workers, failure)
        sequence.recorder.note_failure(failure)
        if had_progressed := self._retries.has_progressed(sequence.output_tokens, reservation.demand.choices):
            suspects.shared(self._suspicion).clear(sequence)
        if failure.is_crash:
            suspects.count_crash(
                self._suspicion, sequence, reservation.engines[failure.worker], had_progressed=had_progressed
            )
        self._retries.count(failure, sequence.output_tokens, had_progressed=had_progressed)
