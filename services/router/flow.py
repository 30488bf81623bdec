"""The request flow: admit, place, prefill, verify, finish or hand off, stream, recover."""

import contextlib
import logging

from baton.common.settings import RouterSettings
from baton.router.admission import Admission, Placement, Ticket
from baton.router.failure import Retries, WorkerFailure
from baton.router.fleet import Fleet
from baton.router.link import Link
from baton.router.run import Run
from baton.router.stream import Stream
from baton.router.suspects import Suspects, Suspicion
from baton.router.verify import checked_results, verified_params
from baton.v1.types_pb2 import FAILURE_CODE_DRAINED, FAILURE_CODE_INVALID

logger = logging.getLogger(__name__)


class Flow:
    def __init__(self, fleet: Fleet, settings: RouterSettings, suspects: Suspects) -> None:
        self.admission = Admission(fleet, settings, suspects)
        self.fleet = fleet
        self.settings = settings
        self.suspects = suspects

    async def serve(self, run: Run, caller: str, suspicion: Suspicion) -> None:
        """Returns when every choice has ended. Cancelling it frees all that the run holds."""
        await _Attempts(self, run, caller, suspicion).serve()


class _Attempts:
    """One run's way through the fleet: an attempt for each group of choices, and one more for each failure."""

    def __init__(self, flow: Flow, run: Run, caller: str, suspicion: Suspicion) -> None:
        self._flow = flow
        self._run = run
        self._caller = caller
        self._suspicion = suspicion
        self._retries = Retries(flow.settings.max_retries)
        self._early_ticket: Ticket | None = None

    async def serve(self) -> None:
        run, admission, recovering = self._run, self._flow.admission, False
        try:
            while not run.is_finished:
                ticket, self._early_ticket = self._early_ticket or self._ticket(recovering), None
                is_new = not (ticket.recovering or run.position or run.output_tokens)
                async with admission.admit(ticket, bounded=is_new) as placement:
                    run.account.note_placement(placement)
                    recovering = not await self._attempt(placement)
            self._flow.suspects.shared(self._suspicion).clear(run)
        finally:
            if self._early_ticket:
                admission.leave(self._early_ticket)

    def _ticket(self, recovering: bool) -> Ticket:
        run, retries = self._run, self._retries
        return Ticket(
            lambda: run.demand(may_transfer=retries.may_transfer),
            run.block_hashes,
            self._caller,
            run.priority,
            recovering,
            self._suspicion,
            retries.avoided,
        )

    async def _attempt(self, placement: Placement) -> bool:
        group = self._run.open_choices[: placement.demand.choices]
        try:
            if self._flow.suspects.shared(self._suspicion).crashes:
                # Workers that died together, or a cut network, must not count against the request again.
                for link in placement.links:
                    await link.confirm_alive()
            if placement.context:
                await self._hand_off(placement, placement.context, group)
            else:
                await self._serve_whole(placement, group)
        except WorkerFailure as failure:
            self._count(placement, failure)
            return False
        return True

    async def _hand_off(self, placement: Placement, context: Link, group: list[int]) -> None:
        run, generation = self._run, placement.generation
        job = run.job(group, placement.prefill_load)
        with contextlib.ExitStack() as held:
            mark_read = held.enter_context(context.handle(job.job_id))
            run.account.enter("prefilling", context.id)
            reply = await context.prefill(job)
            results = checked_results(reply, job, context.id)
            placement.prefill_done()
            if sum(map(run.accept, results)) == len(group):
                return
            context.require_connection()
            generation.require_connection()
            params = verified_params(reply, job, context.id, context.report.info, generation.report.info)
            params.worker_address = context.address
            run.account.enter("transferring", generation.id)

            def handed_off() -> None:
                mark_read()
                for link in placement.links:
                    link.load.clear_handoff_faults()
                run.account.enter("generating", generation.id)

            job = run.job(group, placement.decode_load)
            stream = held.enter_context(generation.generate(job, params, run.accept, handed_off))
            del job, reply, results, params  # copies of the prompt, which a long stream should not keep
            await self._follow(stream)

    async def _serve_whole(self, placement: Placement, group: list[int]) -> None:
        run, worker = self._run, placement.generation
        run.account.enter("prefilling", worker.id)

        def prefilled() -> None:
            placement.prefill_done()
            run.account.enter("generating", worker.id)

        loads = placement.decode_load, placement.prefill_load
        with worker.generate(run.job(group, *loads), None, run.accept, prefilled) as stream:
            await self._follow(stream)

    async def _follow(self, stream: Stream) -> None:
        """A stream goes on where it is until another worker has room for it."""

        def find_room() -> None:
            stream.on_drain = None
            self._early_ticket = ticket = self._ticket(recovering=True)
            ticket.on_decided = lambda: stream.fail(FAILURE_CODE_DRAINED, "it is draining")
            self._flow.admission.enter(ticket)

        stream.on_drain = find_room
        await stream.end()

    def _count(self, placement: Placement, failure: WorkerFailure) -> None:
        """Raises RequestError when the request may not try again."""
        run, suspects = self._run, self._flow.suspects
        self._blame(placement, failure)
        run.account.note_failure(failure)
        if had_progressed := self._retries.has_progressed(run.output_tokens, placement.demand.choices):
            suspects.shared(self._suspicion).clear(run)
        if failure.is_crash:
            suspects.count_crash(self._suspicion, run, placement.engines[failure.worker], had_progressed=had_progressed)
        self._retries.count(failure, run.output_tokens, had_progressed=had_progressed)

    def _blame(self, placement: Placement, failure: WorkerFailure) -> None:
        """Either end may be at fault in a hand-off. The sound one is cleared by a success, or by the other's death."""
        links = placement.links
        for link, partner in zip(links, reversed(links), strict=True):
            if not failure.is_handoff_fault:
                if failure.worker == link.id and failure.code != FAILURE_CODE_INVALID:
                    self._flow.fleet.pause(link)
            elif partner.state != "dead" and link.load.count_handoff_fault(partner.address):
                logger.warning("Worker %s is set aside from hand-offs, as they keep failing", link.id)
