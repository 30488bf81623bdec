"""The request flow: admit, place, prefill, verify, finish or hand off, stream, recover."""

import contextlib
import logging

from baton.common.settings import RouterSettings
from baton.router.admission import Admission, Placement, Ticket
from baton.router.failure import Retries, WorkerFailure
from baton.router.fleet import Fleet
from baton.router.link import Link
from baton.router.run import Run
from baton.router.verify import checked_results, verified_params
from baton.v1.types_pb2 import FAILURE_CODE_INVALID

logger = logging.getLogger(__name__)


class Flow:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.admission = Admission(fleet, settings)
        self._fleet = fleet
        self._settings = settings

    async def serve(self, run: Run, caller: str) -> None:
        """Returns when every choice has ended. Cancelling it frees all that the run holds."""
        retries, recovering = Retries(self._settings.max_retries, self._settings.max_crashes), False
        while not run.is_finished:
            demand = run.demand(may_transfer=retries.may_transfer)
            ticket = Ticket(demand, run.block_hashes, caller, run.priority, recovering, retries.stalled_on)
            async with self.admission.admit(ticket, bounded=not (recovering or run.position)) as placement:
                run.account.note_placement(placement, demand)
                try:
                    if placement.context:
                        await self._hand_off(run, placement, placement.context)
                    else:
                        await self._serve_whole(run, placement)
                except WorkerFailure as failure:
                    self._blame(placement, failure)
                    run.account.note_failure(failure)
                    retries.count(failure, run.output_tokens)
                    recovering = True

    async def _hand_off(self, run: Run, placement: Placement, context: Link) -> None:
        generation, job = placement.generation, run.job(placement.prefill_load)
        with contextlib.ExitStack() as held:
            mark_read = held.enter_context(context.handle(job.job_id))
            run.account.enter("prefilling", context.id)
            reply = await context.prefill(job)
            placement.prefill_done()
            for result in checked_results(reply, job, context.id):
                run.accept(result)
            if run.is_finished:
                return
            context.require_connection()
            generation.require_connection()
            params = verified_params(reply, job, context.id, context.report.info, generation.report.info)
            params.worker_address = context.address
            run.account.enter("transferring", generation.id)

            def handed_off() -> None:
                mark_read()
                for link in (context, generation):
                    link.load.count_handoff(succeeded=True)
                run.account.enter("generating", generation.id)

            job = run.job(placement.decode_load)
            stream = held.enter_context(generation.generate(job, params, run.accept, handed_off))
            del job, reply, params  # copies of the prompt, which a long stream should not keep
            await stream.end()

    async def _serve_whole(self, run: Run, placement: Placement) -> None:
        worker = placement.generation
        run.account.enter("prefilling", worker.id)

        def prefilled() -> None:
            placement.prefill_done()
            run.account.enter("generating", worker.id)

        loads = placement.decode_load, placement.prefill_load
        with worker.generate(run.job(*loads), None, run.accept, prefilled) as stream:
            await stream.end()

    def _blame(self, placement: Placement, failure: WorkerFailure) -> None:
        """Either end may be at fault in a hand-off. The sound one is cleared by its next success."""
        for link in filter(None, (placement.context, placement.generation)):
            if failure.is_handoff_fault and link.load.count_handoff(succeeded=False):
                logger.warning("Worker %s is set aside from hand-offs, as they keep failing", link.id)
            if failure.worker == link.id and failure.code != FAILURE_CODE_INVALID and not failure.is_handoff_fault:
                self._fleet.pause(link)
