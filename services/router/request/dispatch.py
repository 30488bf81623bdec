"""The request flow. `Dispatch._run` takes one attempt at a sequence through these steps:

1. Wait in the queue until placement finds room.
2. If another worker has a prefix of the prompt, pin it there.
3. If the plan has a context worker, prefill on it. That pins the prompt's KV, and the router verifies the params.
4. Generate on the generation worker, which first fetches the last pin, and computes whatever that lacks.
5. If that worker drains or is about to preempt, place the next attempt and pin the stream's KV for it.

When an attempt fails, `Recovery` judges the failure, and the next attempt continues the token log from step 1.
"""

import asyncio
import contextlib
import math

from baton.router.fleet.failure import RULES, WorkerFailure
from baton.router.fleet.job import Job, Sink
from baton.router.fleet.pin import Pin
from baton.router.fleet.verify import checked_results
from baton.router.pool.pool import Pool
from baton.router.pool.prefix import pin_prefix
from baton.router.pool.queue import Ticket
from baton.router.pool.reservation import Reservation
from baton.router.pool.suspects import Suspicion
from baton.router.request.attempt import Attempt, AttemptStatus
from baton.router.request.recovery import Recovery
from baton.router.request.sequence import Sequence
from baton.scheduling.shares import Tenant
from baton.scheduling.views import WorkerView
from baton.v1.generation_pb2 import Start
from baton.v1.types_pb2 import FAILURE_CODE_CROWDED, Output


class Dispatch:
    """Serves one sequence, with an attempt for each group of choices and one more for each failure or move."""

    def __init__(
        self, pool: Pool, sequence: Sequence, tenant: Tenant, body_digest: str, turn: asyncio.Lock, max_retries: int
    ) -> None:
        """A request's sequences share `turn`. They join the queue one at a time, so that a batch cannot fill it."""
        self._pool = pool
        self._queue = pool.flex_queue if sequence.recorder.is_flex else pool.queue
        self._sequence = sequence
        self._tenant = tenant
        self._turn = turn
        suspicion = Suspicion(pool.suspects.body(tenant.name, body_digest), sequence.position)
        self._recovery = Recovery(pool, sequence, suspicion, max_retries)
        self._moved: Attempt | None = None  # the next attempt, once step 5 has placed it

    async def serve(self) -> None:
        """Returns when every choice has ended. Cancelling it frees all that the sequence holds."""
        sequence, recovering = self._sequence, False
        earlier_tokens = sequence.new_tokens
        try:
            while not sequence.is_finished:
                attempt, self._moved = self._moved or self._new_attempt(recovering), None
                try:
                    await self._run(attempt)
                    recovering = False
                except WorkerFailure as failure:
                    self._recovery.handle(failure, attempt)
                    recovering = True
                finally:
                    attempt.close()
        finally:
            self._queue.shares.charge(self._tenant, sequence.new_tokens - earlier_tokens)
            if self._moved:
                self._moved.close()

    async def _run(self, attempt: Attempt) -> None:
        if attempt.status is AttemptStatus.QUEUED:
            await self._place(attempt)
        self._sequence.note_placement(attempt.reservation)
        if attempt.reservation.presence.is_suspect:
            # Workers that died together, or a cut network, must not count against the request again.
            for worker in attempt.reservation.workers:
                await worker.confirm_alive()
        await self._pin_prefix(attempt)
        group = self._group(attempt.reservation)
        attempt.enter(AttemptStatus.PREFILLING)
        self._sequence.recorder.enter("prefilling", attempt.reservation.prefiller.id)
        if attempt.reservation.context and await self._prefill(attempt, group):
            return
        with contextlib.closing(self._generate(attempt, group)) as job:
            if job.is_flex:
                attempt.reservation.presence.give_way = lambda: job.ask_to_move(FAILURE_CODE_CROWDED)
            await self._stream(job, attempt.reservation.generation.load.view)

    async def _place(self, attempt: Attempt) -> None:
        """Step 1."""
        sequence, ticket = self._sequence, attempt.ticket
        is_new = not (ticket.recovering or sequence.position or sequence.output_tokens)
        async with contextlib.nullcontext() if ticket.recovering else self._turn:
            await self._queue.admit(ticket, bounded=is_new)
        attempt.enter(AttemptStatus.PLACED)

    async def _pin_prefix(self, attempt: Attempt, running_job_id: str = "") -> None:
        """Step 2."""
        reservation = attempt.reservation
        if reservation.prefix_holder and not attempt.prefix:
            job = self._sequence.job(self._group(reservation)[:1])
            attempt.prefix = await pin_prefix(reservation, job, self._pool.fleet.directory, running_job_id)

    async def _prefill(self, attempt: Attempt, group: list[int]) -> bool:
        """Step 3. Returns whether every choice of the group has ended with its first token."""
        sequence, reservation = self._sequence, attempt.reservation
        context, job = reservation.prefiller, sequence.job(group, reservation.context_load())
        attempt.hand_off = Pin(context, reservation.generation, job.job_id)
        reply = await context.prefill(job, attempt.prefix.params if attempt.prefix else None)
        results = checked_results(reply, job, context.id)
        attempt.end_prefill()
        if sum(sequence.accept(result, result.token_ids[:]) for result in results) == len(group):
            return True
        attempt.hand_off.verify(reply, job)
        attempt.enter(AttemptStatus.TRANSFERRING)
        sequence.recorder.enter("transferring", reservation.generation.id)
        return False

    def _generate(self, attempt: Attempt, group: list[int]) -> Job:
        """Step 4. The job's outputs go straight to the sequence."""
        sequence, reservation = self._sequence, attempt.reservation
        pin = attempt.hand_off or attempt.prefix

        def on_first_output() -> None:
            if pin:
                pin.mark_fetched()
                pin.holder.load.clear_transfer_faults()
                pin.reader.load.clear_transfer_faults()
            if attempt.status is AttemptStatus.PREFILLING:
                attempt.end_prefill()
            attempt.enter(AttemptStatus.GENERATING)
            sequence.recorder.enter("generating", reservation.generation.id)

        job = sequence.job(group, reservation.generation_load())
        start = Start(job=job, disaggregated_params=pin.params if pin else None)
        return reservation.generation.generate(start, self._sink(reservation), on_first_output)

    async def _stream(self, job: Job, worker: WorkerView) -> None:
        """Step 5. A job that should move goes on where it is until another worker has room, and its KV is pinned."""
        move: Attempt | None = None
        try:
            while await job.wait_for_wake():
                # Flex work leaves at once, as it could wait long for room elsewhere and must not hold up a drain.
                # It stays if its version is being replaced, since no other worker could continue it.
                if job.is_flex and (self._pool.available_workers or not self._pool.siblings):
                    job.fail(job.reason_to_move, RULES[job.reason_to_move].what)
                    continue
                move = move or self._new_attempt(recovering=True, leaves=worker)
                self._queue.enter(move.ticket)
                if move.ticket.outcome:
                    await self._place(move)
                    await self._pin_prefix(move, job.id)
                    if not job.status.is_final:
                        self._moved, move = move, None
                        job.fail(job.reason_to_move, RULES[job.reason_to_move].what)
                elif job.reason_to_move == FAILURE_CODE_CROWDED:  # waiting for room would hold up the queue
                    move.close()
                    move = None
                else:
                    move.ticket.on_decided = job.wake
        finally:
            if move:
                move.close()

    def _sink(self, reservation: Reservation) -> Sink:
        """Returns what takes the job's outputs. For a suspect, it also notes when the attempt is past its start."""
        sequence = self._sequence
        if not reservation.presence.is_suspect:
            return sequence.accept
        mark: float = sequence.output_tokens + max(reservation.demand.choices, self._recovery.start_tokens)

        def accept(output: Output, tokens: list[int]) -> bool:
            nonlocal mark
            has_ended = sequence.accept(output, tokens)
            if sequence.output_tokens > mark:
                mark = math.inf
                reservation.presence.end_start()
                self._queue.advance()
            return has_ended

        return accept

    def _group(self, reservation: Reservation) -> list[int]:
        """The choices that run in one attempt."""
        return self._sequence.open_choices[: reservation.demand.choices]

    def _new_attempt(self, recovering: bool, leaves: WorkerView | None = None) -> Attempt:
        sequence, recovery = self._sequence, self._recovery
        recovery.forgive_if_going_well()
        ticket = Ticket(
            lambda: sequence.demand(may_transfer=recovery.may_transfer, may_fetch=recovery.may_fetch, leaves=leaves),
            sequence.block_hashes,
            self._tenant,
            sequence.priority,
            recovering,
            recovery.suspicion,
            recovery.avoided,
        )
        return Attempt(self._queue, ticket)
