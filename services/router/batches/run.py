"""One router's work on one batch: check its file, answer its lines, and write its results."""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from baton.router.batches.holder import RENEW_SECONDS, Holder
from baton.router.batches.input_file import BadFile, InputFile
from baton.router.batches.log import BatchLog, Lost, input_path
from baton.router.batches.records import FILE_PREFIX, Batch, Outcome, Status, new_id
from baton.router.batches.sender import Sender, why_stop
from baton.router.batches.shared import Shared
from baton.router.batches.storage import StorageFailed, in_turn

logger = logging.getLogger(__name__)


class BatchRun:
    def __init__(self, shared: Shared, log: BatchLog, *, may_send: bool) -> None:
        """Without `may_send`, it does only what takes no worker, and then leaves the batch to be claimed again."""
        self.may_send = may_send
        self._shared = shared
        self._holder = Holder(shared, log)

    @property
    def batch(self) -> Batch:
        return self._holder.batch

    async def run(self) -> None:
        """If it is cancelled, it stores the answers that it has, and frees the batch for another router."""
        holder = self._holder
        with contextlib.suppress(Lost, StorageFailed):  # the lease then runs out, unless another router renews it
            if not await holder.claim():
                return
            try:
                async with holder.holding_lease():
                    await self._work()
            except asyncio.CancelledError:
                with contextlib.suppress(Lost, StorageFailed):
                    await holder.release()
                raise
            await (holder.log.delete() if self.batch.has_ended else holder.release())

    async def _work(self) -> None:
        holder = self._holder
        await holder.read_answers()
        can_end = self.batch.has_ended or await self._answer_input()
        await holder.count_usage()
        if not can_end:
            return
        if not self.batch.has_ended:
            await self._finalize()
        await self._shared.files.catalog.save(self.batch)
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.batch.counts.items())
        logger.info("Batch %s %s: %s", self.batch.id, self.batch.status, counts or "its file is bad")
        while not await holder.count_usage():  # the log is kept until the ledger has its usage  # noqa: ASYNC110
            await asyncio.sleep(RENEW_SECONDS)

    async def _answer_input(self) -> bool:
        """Returns whether the batch can end, because every line has its answer or because the file is bad."""
        storage, batch, path = self._shared.storage, self.batch, input_path(self.batch.id)
        if batch.total and not batch.unanswered:
            return True
        try:
            if await storage.size(path) != batch.input_bytes:
                raise BadFile("input_damaged", "The batch's copy of its input has been lost or damaged.")
            async with storage.opened(path, batch.input_bytes) as file:
                await self._answer_file(InputFile(file, batch.endpoint, self._shared.max_line_bytes))
        except BadFile as error:
            problem = error.problem
            await self._holder.append(lambda batch: replace(batch, problem=problem))
            return True
        return not self.batch.unanswered

    async def _answer_file(self, file: InputFile) -> None:
        holder, sender = self._holder, Sender(self._shared, self._holder, file)
        plan = await in_turn(lambda: file.plan(holder.answered))
        if not self.batch.total or self.batch.status is Status.VALIDATING:
            known = tuple(name for name in plan.models if sender.pools_of(name))
            model = sender.pools_of(known[0])[0].name if known else None
            await holder.append(lambda batch: _checked(batch, plan.total, model, known))
        if self.may_send and not why_stop(self.batch):
            await sender.send(plan.lines)
        if why := why_stop(self.batch):
            await sender.give_up([line for line in plan.lines if line.number not in holder.answered], why)

    async def _finalize(self) -> None:
        """Whichever router does this writes the same files, so it can be done again after a death."""
        await self._holder.append(_finalizing)
        files, batch, joined = self._shared.files, self.batch, self._holder.joined
        outputs, errors = joined(lambda answers: answers.outputs), joined(lambda answers: answers.errors)
        if batch.is_of_messages:
            await files.catalog.save_content(batch.owner, batch.id, outputs)
        for id, kind, content in ((batch.output_file_id, "output", outputs), (batch.error_file_id, "error", errors)):
            if id:
                name = f"{batch.id}_{kind}.jsonl"
                await files.add(batch.owner, id, name, "batch_output", content, batch.output_seconds)
        await self._holder.append(lambda batch: batch.entering(_last_status(batch)))


def _checked(batch: Batch, total: int, model: str | None, known_models: tuple[str, ...]) -> Batch:
    batch = replace(batch, total=total, model=model, known_models=known_models)
    return batch.entering(Status.IN_PROGRESS) if batch.may_enter(Status.IN_PROGRESS) else batch


def _finalizing(batch: Batch) -> Batch:
    succeeded = batch.counts.get(Outcome.SUCCEEDED, 0)
    if succeeded and not (batch.is_of_messages or batch.output_file_id):
        batch = replace(batch, output_file_id=new_id(FILE_PREFIX))
    if sum(batch.counts.values()) > succeeded and not (batch.is_of_messages or batch.error_file_id):
        batch = replace(batch, error_file_id=new_id(FILE_PREFIX))
    return batch.entering(Status.FINALIZING) if batch.may_enter(Status.FINALIZING) else batch


def _last_status(batch: Batch) -> Status:
    if batch.status is Status.CANCELLING:
        return Status.CANCELLED
    return Status.FAILED if batch.problem else Status.EXPIRED if Outcome.EXPIRED in batch.counts else Status.COMPLETED
