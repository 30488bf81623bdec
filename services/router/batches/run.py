"""One router's work on one batch: check its file, answer its lines, and write its results."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from baton.common.service_tier import ServiceTier
from baton.common.tasks import Tasks, wait_at_most
from baton.router.batches.answers import CANCELLED, EXPIRED, NO_ROOM, Reply, Unsent, Unstored
from baton.router.batches.feeder import Attempt, Feeder, Room, Stage
from baton.router.batches.files import Files
from baton.router.batches.input_file import BadFile, InputFile, Line
from baton.router.batches.log import NO_ANSWERS, Answers, BatchLog, Lost, input_path
from baton.router.batches.records import FILE_PREFIX, Batch, Outcome, Problem, Status, new_id
from baton.router.batches.storage import Storage, StorageFailed, in_thread, in_turn
from baton.router.metrics import RouterMetrics
from baton.router.pool.names import owners
from baton.router.pool.pool import Pool
from baton.router.pool.pools import Pools
from baton.router.request.caller import Caller
from baton.router.request.request_limits import half_of
from baton.state.store import RedisAway
from baton.state.usage import Entry, UsageLedger

logger = logging.getLogger(__name__)

RENEW_SECONDS = 2.0
STORE_SECONDS = 1.0
# A batch keeps pace if it answers its lines evenly between these two shares of its window.
_PACE_FROM, _PACE_TO = 0.1, 0.9
_READ_AT_ONCE_BYTES = 256 << 10
_MOST_FAILURES = 3


@dataclass(frozen=True, slots=True)
class Shared:
    """What the batches of one router have in common."""

    router_id: str
    max_line_bytes: int
    storage: Storage
    files: Files
    pools: Pools
    metrics: RouterMetrics
    ledger: UsageLedger | None
    find_caller: Callable[[str, str], Caller | None]  # by its name and credential, while it has a key
    send: Callable[[Caller, str, bytes, Attempt], Awaitable[Reply]]


def lines_due(batch: Batch) -> int:
    share = (time.time() - batch.created_at) / (batch.expires_at - batch.created_at)
    return round(batch.total * min(1.0, (share - _PACE_FROM) / (_PACE_TO - _PACE_FROM)))


def why_stop(batch: Batch) -> Unsent | None:
    """Returns the answer for all remaining lines, if the batch must send no more."""
    if batch.status is Status.CANCELLING:
        return CANCELLED
    return NO_ROOM if batch.problem else EXPIRED if time.time() >= batch.expires_at else None


class BatchRun:
    def __init__(self, shared: Shared, log: BatchLog, *, may_send: bool) -> None:
        """Without `may_send`, it does only what takes no worker, and then leaves the batch to be claimed again."""
        self.may_send = may_send
        self._shared = shared
        self._log = log
        self._claim = secrets.token_hex(8)
        self._answered: set[int] = set()
        self._failures = Counter[int]()
        self._unstored = Unstored(log.batch)
        self._uncounted: deque[tuple[int, Sequence[Entry]]] = deque()
        self._should_store, self._should_renew = asyncio.Event(), asyncio.Event()

    @property
    def batch(self) -> Batch:
        return self._log.batch

    async def run(self) -> None:
        """If it is cancelled, it stores the answers that it has, and frees the batch for another router."""
        seen = self.batch.claim
        with contextlib.suppress(Lost, StorageFailed):  # the lease then runs out, unless another router renews it
            await self._log.append(
                lambda batch: (
                    replace(batch, router=self._shared.router_id, claim=self._claim) if batch.claim == seen else None
                )
            )
            if self.batch.claim != self._claim:
                return
            try:
                async with self._holding_lease():
                    await self._work()
            except asyncio.CancelledError:
                with contextlib.suppress(Lost, StorageFailed):
                    await self._release()
                raise
            await (self._log.delete() if self.batch.has_ended else self._release())

    async def _work(self) -> None:
        shared = self._shared
        async for number, answers in self._log.answers():
            self._answered.update(answers.numbers)
            self._uncounted.append((number, answers.usage))
        if not self.batch.has_ended and (self.batch.unanswered or not self.batch.total):
            async with shared.storage.opened(input_path(self.batch.id), self.batch.input_bytes) as file:
                await self._answer_file(InputFile(file, self.batch.endpoint, shared.max_line_bytes))
        await self._count_usage()
        if not self.batch.has_ended:
            if self.batch.unanswered:
                return
            await self._finalize()
        await shared.files.catalog.save(self.batch)
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.batch.counts.items())
        logger.info("Batch %s %s: %s", self.batch.id, self.batch.status, counts or "its file is bad")
        while not await self._count_usage():  # the log is kept until the ledger has its usage  # noqa: ASYNC110
            await asyncio.sleep(RENEW_SECONDS)

    async def _answer_file(self, file: InputFile) -> None:
        try:
            plan = await in_turn(lambda: file.plan(self._answered))
        except BadFile as error:
            problem = error.problem
            await self._append(lambda batch: _refused(batch, problem))
            return
        if not self.batch.total or self.batch.status is Status.VALIDATING:
            known = tuple(name for name in plan.models if self._pools_of(name))
            model = self._pools_of(known[0])[0].name if known else None
            await self._append(lambda batch: _checked(batch, plan.total, model, known))
        if self.may_send and not why_stop(self.batch):
            await self._send_lines(file, plan.lines)
        if why := why_stop(self.batch):
            await self._give_up(file, [line for line in plan.lines if line.number not in self._answered], why)

    async def _send_lines(self, file: InputFile, lines: list[Line]) -> None:
        """Returns when all have their answers stored, or when the batch must stop."""
        files, owner = self._shared.files, self.batch.owner
        stored_bytes = (await files.catalog.stored(owner)).size
        feeding = asyncio.create_task(self._feed(file, lines))
        feeding.add_done_callback(lambda _: self._should_store.set())
        try:
            while not (feeding.done() or why_stop(self.batch)):
                await wait_at_most(self._should_store, STORE_SECONDS)
                self._should_store.clear()
                self._require_claim(await self._log.catch_up())
                await self._store_answers()
                await self._count_usage()
                if not files.fits(owner, stored_bytes) and self.batch.unanswered:
                    stored_bytes = (await files.stored(owner)).size  # files may have been deleted, or have expired
                    if not files.fits(owner, stored_bytes):
                        await self._append(lambda batch: replace(batch, problem=Problem(*NO_ROOM[1:])))
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
        if not feeding.cancelled():
            feeding.result()
        await self._store_answers()

    async def _feed(self, file: InputFile, lines: list[Line]) -> None:
        """Each model gets its lines at its own pace, so one that is busy or away holds up no other."""
        served = {name: pools[0].name for name in self.batch.known_models if (pools := self._pools_of(name))}

        def feeders() -> list[Feeder]:
            groups: defaultdict[str | None, list[Line]] = defaultdict(list)
            for line in lines:
                groups[None if line.model is None else served.get(line.model)].append(line)
            answer = partial(self._answer, file)
            return [Feeder(group, answer, partial(self._room, model), self._is_away) for model, group in groups.items()]

        async with asyncio.TaskGroup() as tasks:
            for feeder in await in_thread(feeders):  # 50,000 lines would pause every stream
                tasks.create_task(feeder.run())

    async def _answer(self, file: InputFile, attempt: Attempt) -> float | None:
        """Returns None once the line has its answer, or else how long to wait before another try."""
        shared, batch = self._shared, self.batch
        request = await in_thread(lambda: file.read(attempt.line))
        if request.mistake:
            self._add(attempt.line, request.custom_id, Unsent(Outcome.ERRORED, "invalid_request", request.mistake))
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
        self._add(attempt.line, request.custom_id, reply)
        return None

    def _room(self, model: str | None) -> Room:
        batch = self.batch
        caller = self._shared.find_caller(batch.owner, batch.credential)
        if not caller or self._unstored.is_full:
            return Room(0, 0, 0, 0)
        workers = [worker for pool in self._pools_of(model or "") for worker in pool.fleet.snapshot.workers]
        behind = lines_due(batch) - len(self._answered)
        promoted = behind if caller.service_tier is ServiceTier.DEFAULT else 0
        return Room(
            caller.concurrent_requests if promoted > 0 else half_of(caller.concurrent_requests),
            max(1, len(workers)),
            sum(worker.kv_total_tokens for worker in workers),
            promoted,
        )

    def _is_away(self, model: str | None) -> bool:
        """A router forgets a further model while it has no workers, and at its start knows no adapters."""
        return model in self.batch.known_models and not self._pools_of(model or "")

    def _pools_of(self, model: str) -> list[Pool]:
        offered = self._shared.pools.offered
        if model:
            return owners(offered, model)
        return [pool for pool in offered if pool.api and pool.api.serves(self.batch.endpoint)][:1]

    async def _give_up(self, file: InputFile, lines: list[Line], why: Unsent) -> None:
        remaining = iter(lines)

        def read_some() -> list[tuple[Line, str | None]]:
            some: list[tuple[Line, str | None]] = []
            size = 0
            while size < _READ_AT_ONCE_BYTES and len(some) < 256 and (line := next(remaining, None)):
                some.append((line, file.read(line).custom_id))
                size += line.size
            return some

        while some := await in_thread(read_some):
            for line, custom_id in some:
                self._add(line, custom_id, why)
            if self._unstored.is_full:
                await self._store_answers()
        await self._store_answers()

    def _add(self, line: Line, custom_id: str | None, result: Reply | Unsent) -> None:
        self._unstored.add(line.number, custom_id, result)
        self._answered.add(line.number)
        if self._unstored.is_full:
            self._should_store.set()

    async def _store_answers(self) -> None:
        """Answers are written at most once. If that fails the run ends, and the next one reads what is left."""
        if not (unstored := self._unstored).counts:
            return
        self._unstored, answers = Unstored(self.batch), unstored.answers
        await self._append(unstored.added_to, answers)
        self._uncounted.append((self.batch.number, answers.usage))
        for outcome, count in unstored.counts.items():
            self._shared.metrics.batch_lines.labels(self.batch.model or "", outcome).inc(count)

    async def _count_usage(self) -> bool:
        """Returns false while Redis is away. The ledger ignores an entry that an earlier router has added."""
        with contextlib.suppress(RedisAway):
            while self._uncounted:
                number, entries = self._uncounted[0]
                if entries and self._shared.ledger:
                    await self._shared.ledger.add_once(self.batch.id, number, entries)
                self._uncounted.popleft()
        return not self._uncounted

    async def _finalize(self) -> None:
        """Whichever router does this writes the same files, so it can be done again after a death."""
        await self._append(_finalizing)
        files, batch = self._shared.files, self.batch

        async def joined(part: Callable[[Answers], bytes]) -> AsyncIterator[bytes]:
            async for _, answers in self._log.answers():
                if chunk := part(answers):
                    yield chunk

        outputs, errors = joined(lambda answers: answers.outputs), joined(lambda answers: answers.errors)
        if batch.is_of_messages:
            await files.catalog.save_content(batch.owner, batch.id, outputs)
        for id, kind, content in ((batch.output_file_id, "output", outputs), (batch.error_file_id, "error", errors)):
            if id:
                name = f"{batch.id}_{kind}.jsonl"
                await files.add(batch.owner, id, name, "batch_output", content, batch.output_seconds)
        await self._append(lambda batch: batch.entering(_last_status(batch)))

    async def _release(self) -> None:
        await self._store_answers()
        await self._append(lambda batch: replace(batch, router="", claim=""))
        await self._log.renew_lease()

    async def _append(self, change: Callable[[Batch], Batch], answers: Answers = NO_ANSWERS) -> None:
        await self._log.append(lambda batch: change(self._require_claim(batch)), answers)
        self._should_renew.set()

    def _require_claim(self, batch: Batch) -> Batch:
        if batch.claim != self._claim:
            raise Lost
        return batch

    @contextlib.asynccontextmanager
    async def _holding_lease(self) -> AsyncIterator[None]:
        is_held = True

        async def keep_renewing() -> None:
            while is_held:
                self._should_renew.clear()
                with contextlib.suppress(StorageFailed):
                    await self._log.renew_lease()
                await wait_at_most(self._should_renew, RENEW_SECONDS)

        renewing = Tasks().spawn(keep_renewing())
        try:
            yield
        finally:
            is_held = False  # a cancel would not stop a write under way, which could bring a deleted lease back
            self._should_renew.set()
            await asyncio.shield(renewing)


def _refused(batch: Batch, problem: Problem) -> Batch:
    return replace(batch, problem=problem).entering(
        Status.FAILED if batch.may_enter(Status.FAILED) else Status.CANCELLED
    )


def _checked(batch: Batch, total: int, model: str | None, known_models: tuple[str, ...]) -> Batch:
    batch = replace(batch, total=total, model=model, known_models=known_models)
    return batch.entering(Status.IN_PROGRESS) if batch.may_enter(Status.IN_PROGRESS) else batch


def _finalizing(batch: Batch) -> Batch:
    succeeded = batch.counts.get(Outcome.SUCCEEDED, 0)
    if not (batch.is_of_messages or batch.output_file_id or batch.error_file_id):
        output_id, error_id = (new_id(FILE_PREFIX) if lines else None for lines in (succeeded, batch.total - succeeded))
        batch = replace(batch, output_file_id=output_id, error_file_id=error_id)
    return batch.entering(Status.FINALIZING) if batch.may_enter(Status.FINALIZING) else batch


def _last_status(batch: Batch) -> Status:
    if batch.status is Status.CANCELLING:
        return Status.CANCELLED
    return Status.FAILED if batch.problem else Status.EXPIRED if Outcome.EXPIRED in batch.counts else Status.COMPLETED
