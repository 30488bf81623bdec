"""Gets each line of a batch its answer, or the reason why it has none."""

import asyncio
import time
from collections import Counter, defaultdict
from functools import partial

from msgspec.structs import replace

from baton.common.service_tier import ServiceTier
from baton.common.tasks import wait_at_most
from baton.router.batches.answers import CANCELLED, EXPIRED, NO_ROOM, Unsent
from baton.router.batches.feeder import Attempt, Feeder, Room, Stage
from baton.router.batches.holder import RENEW_SECONDS, Holder
from baton.router.batches.input_file import InputFile, Line
from baton.router.batches.records import Batch, Outcome, Problem, Status
from baton.router.batches.shared import Shared
from baton.router.batches.storage import in_thread
from baton.router.pool.names import owners
from baton.router.pool.pool import Pool
from baton.router.request.request_limits import half_of

STORE_SECONDS = 1.0
# A batch keeps pace if it answers its lines evenly between these two shares of its window.
_PACE_FROM, _PACE_TO = 0.1, 0.9
_READ_AT_ONCE_BYTES = 256 << 10
_MOST_FAILURES = 3


def lines_due(batch: Batch) -> int:
    share = (time.time() - batch.created_at) / (batch.expires_at - batch.created_at)
    return round(batch.total * min(1.0, (share - _PACE_FROM) / (_PACE_TO - _PACE_FROM)))


def why_stop(batch: Batch) -> Unsent | None:
    """Returns the answer for all remaining lines, if the batch must send no more."""
    if batch.status is Status.CANCELLING:
        return CANCELLED
    return NO_ROOM if batch.problem else EXPIRED if time.time() >= batch.expires_at else None


class Sender:
    def __init__(self, shared: Shared, holder: Holder, file: InputFile) -> None:
        self._shared = shared
        self._holder = holder
        self._file = file
        self._failures = Counter[int]()

    async def send(self, lines: list[Line]) -> None:
        """Returns when all have their answers stored, or when the batch must stop."""
        files, holder, owner = self._shared.files, self._holder, self._holder.batch.owner
        stored_bytes = (await files.catalog.stored(owner)).size
        feeding = asyncio.create_task(self._feed(lines))
        feeding.add_done_callback(lambda _: holder.should_store.set())
        try:
            while not (feeding.done() or why_stop(holder.batch)):
                await wait_at_most(holder.should_store, STORE_SECONDS)
                holder.should_store.clear()
                await holder.catch_up()
                await holder.store_answers()
                await holder.count_usage()
                if not files.fits(owner, stored_bytes) and holder.batch.unanswered:
                    stored_bytes = (await files.stored(owner)).size  # files may have been deleted, or have expired
                    if not files.fits(owner, stored_bytes):
                        await holder.append(lambda batch: replace(batch, problem=Problem(*NO_ROOM[1:])))
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
        if not feeding.cancelled():
            feeding.result()
        await holder.store_answers()

    async def give_up(self, lines: list[Line], why: Unsent) -> None:
        remaining = iter(lines)

        def read_some() -> list[tuple[Line, str | None]]:
            some: list[tuple[Line, str | None]] = []
            size = 0
            while size < _READ_AT_ONCE_BYTES and len(some) < 256 and (line := next(remaining, None)):
                some.append((line, self._file.read(line).custom_id))
                size += line.size
            return some

        while some := await in_thread(read_some):
            for line, custom_id in some:
                self._holder.add(line, custom_id, why)
            if self._holder.unstored.is_full:
                await self._holder.store_answers()
        await self._holder.store_answers()

    def pools_of(self, model: str) -> list[Pool]:
        offered = self._shared.pools.offered
        if model:
            return owners(offered, model)
        return [pool for pool in offered if pool.api and pool.api.serves(self._holder.batch.endpoint)][:1]

    async def _feed(self, lines: list[Line]) -> None:
        """Each model gets its lines at its own pace, so one that is busy or away holds up no other."""
        served = {name: pools[0].name for name in self._holder.batch.known_models if (pools := self.pools_of(name))}

        def feeders() -> list[Feeder]:
            groups: defaultdict[str | None, list[Line]] = defaultdict(list)
            for line in lines:
                groups[None if line.model is None else served.get(line.model)].append(line)
            return [
                Feeder(group, self._answer, partial(self._room, model), self._is_away)
                for model, group in groups.items()
            ]

        async with asyncio.TaskGroup() as tasks:
            for feeder in await in_thread(feeders):  # 50,000 lines would pause every stream
                tasks.create_task(feeder.run())

    async def _answer(self, attempt: Attempt) -> float | None:
        """Returns None once the line has its answer, or else how long to wait before another try."""
        shared, batch = self._shared, self._holder.batch
        request = await in_thread(lambda: self._file.read(attempt.line))
        if request.mistake:
            refusal = Unsent(Outcome.ERRORED, "invalid_request", request.mistake)
            self._holder.add(attempt.line, request.custom_id, refusal)
            return None
        if not (caller := shared.find_caller(batch.owner, batch.credential)):
            return RENEW_SECONDS
        if attempt.tier is ServiceTier.DEFAULT:
            shared.metrics.promoted_lines.labels(batch.model or "").inc()
        reply = await shared.send(caller, batch.endpoint, request.body, attempt)
        if reply.status >= 400 and (attempt.stop.is_set() or self._is_away(attempt.line.model)):
            return 0.0
        if reply.status == 503 and attempt.stage > Stage.QUEUED:  # workers have failed it, which may be its own fault
            self._failures[attempt.line.number] += 1
            if self._failures[attempt.line.number] < _MOST_FAILURES:
                return 0.0
        elif reply.retry_after is not None:
            return reply.retry_after
        self._holder.add(attempt.line, request.custom_id, reply)
        return None

    def _room(self, model: str | None) -> Room:
        batch = self._holder.batch
        caller = self._shared.find_caller(batch.owner, batch.credential)
        if not caller or self._holder.unstored.is_full:
            return Room(0, 0, 0, 0)
        workers = [worker for pool in self.pools_of(model or "") for worker in pool.fleet.snapshot.workers]
        behind = lines_due(batch) - len(self._holder.answered)
        promoted = behind if caller.service_tier is ServiceTier.DEFAULT else 0
        return Room(
            caller.concurrent_requests if promoted > 0 else half_of(caller.concurrent_requests),
            max(1, len(workers)),
            sum(worker.kv_total_tokens for worker in workers),
            promoted,
        )

    def _is_away(self, model: str | None) -> bool:
        """A router forgets a further model while it has no workers, and at its start knows no adapters."""
        return model in self._holder.batch.known_models and not self.pools_of(model or "")
