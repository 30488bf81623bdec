"""A router's claim on one batch: its lease, and its writes to the log and to the usage ledger."""

import asyncio
import contextlib
import secrets
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import replace

from baton.common.tasks import Tasks, wait_at_most
from baton.router.batches.answers import Reply, Unsent, Unstored
from baton.router.batches.input_file import Line
from baton.router.batches.log import NO_ANSWERS, Answers, BatchLog, Lost
from baton.router.batches.records import Batch, Outcome
from baton.router.batches.shared import Shared
from baton.router.batches.storage import StorageFailed
from baton.state.store import RedisAway
from baton.state.usage import Entry

RENEW_SECONDS = 2.0


class Holder:
    """A write raises `Lost` once another router has claimed the batch."""

    def __init__(self, shared: Shared, log: BatchLog) -> None:
        self.log = log
        self.answered: set[int] = set()  # the numbers of lines, whether or not their answers are stored yet
        self.unstored = Unstored(log.batch)
        self.should_store = asyncio.Event()
        self._shared = shared
        self._claim = secrets.token_hex(8)
        self._uncounted: deque[tuple[int, Sequence[Entry]]] = deque()
        self._damaged: set[int] = set()  # the numbers of entries
        self._should_renew = asyncio.Event()

    @property
    def batch(self) -> Batch:
        return self.log.batch

    async def claim(self) -> bool:
        """Returns false if another router was quicker."""
        seen, router = self.batch.claim, self._shared.router_id
        await self.log.append(
            lambda batch: replace(batch, router=router, claim=self._claim) if batch.claim == seen else None
        )
        return self.batch.claim == self._claim

    async def read_answers(self) -> None:
        """Takes the answers of damaged entries out of the batch's counts, so that their lines run again."""
        counts = Counter[Outcome]()
        async for number, answers in self.log.answers():
            if answers is None:
                self._damaged.add(number)
                continue
            self.answered.update(answers.numbers)
            self._uncounted.append((number, answers.usage))
            counts.update(answers.counts)
        if self._damaged and not self.batch.has_ended:
            await self.append(lambda batch: replace(batch, counts=dict(counts)))

    async def joined(self, part: Callable[[Answers], bytes]) -> AsyncIterator[bytes]:
        """Yields this part of all stored answers."""
        async for number, answers in self.log.answers():
            if number in self._damaged:
                continue
            if answers is None:
                raise StorageFailed("a batch has lost answers, so those lines will run again")
            if chunk := part(answers):
                yield chunk

    async def catch_up(self) -> None:
        self._require_claim(await self.log.catch_up())

    def add(self, line: Line, custom_id: str | None, result: Reply | Unsent) -> None:
        self.unstored.add(line.number, custom_id, result)
        self.answered.add(line.number)
        if self.unstored.is_full:
            self.should_store.set()

    async def store_answers(self) -> None:
        """Answers are written at most once. If that fails the run ends, and the next one reads what is left."""
        if not (unstored := self.unstored).counts:
            return
        self.unstored, answers = Unstored(self.batch), unstored.answers
        await self.append(unstored.added_to, answers)
        self._uncounted.append((self.batch.number, answers.usage))
        for outcome, count in unstored.counts.items():
            self._shared.metrics.batch_lines.labels(self.batch.model or "", outcome).inc(count)

    async def count_usage(self) -> bool:
        """Returns false while Redis is away. The ledger ignores an entry that an earlier router has added."""
        with contextlib.suppress(RedisAway):
            while self._uncounted:
                number, entries = self._uncounted[0]
                if entries and self._shared.ledger:
                    await self._shared.ledger.add_once(self.batch.id, number, entries)
                self._uncounted.popleft()
        return not self._uncounted

    async def release(self) -> None:
        await self.store_answers()
        await self.append(lambda batch: replace(batch, router="", claim=""))
        await self.log.renew_lease()

    async def append(self, change: Callable[[Batch], Batch], answers: Answers = NO_ANSWERS) -> None:
        await self.log.append(lambda batch: change(self._require_claim(batch)), answers)
        self._should_renew.set()

    def _require_claim(self, batch: Batch) -> Batch:
        if batch.claim != self._claim:
            raise Lost
        return batch

    @contextlib.asynccontextmanager
    async def holding_lease(self) -> AsyncIterator[None]:
        is_held = True

        async def keep_renewing() -> None:
            while is_held:
                self._should_renew.clear()
                with contextlib.suppress(StorageFailed):
                    await self.log.renew_lease()
                await wait_at_most(self._should_renew, RENEW_SECONDS)

        renewing = Tasks().spawn(keep_renewing())
        try:
            yield
        finally:
            is_held = False  # a cancel would not stop a write under way, which could bring a deleted lease back
            self._should_renew.set()
            await asyncio.shield(renewing)
