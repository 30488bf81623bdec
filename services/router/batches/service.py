"""What the routes of both APIs do with batches."""

import asyncio
import contextlib
import random
import time
from typing import IO, Any

from baton.common.errors import RequestError
from baton.common.settings import RouterSettings
from baton.router.batches.catalog import ORPHAN_SECONDS, content_path, is_id
from baton.router.batches.claims import Claims
from baton.router.batches.files import Files, no_such_file
from baton.router.batches.log import BatchLog, Lost, input_path, lease_path, read_lease
from baton.router.batches.records import Batch, Status, age_of, new_id
from baton.router.batches.storage import Storage, StorageFailed
from baton.router.request.caller import Caller

_MOST_OPEN = 1000
_SWEEP_SECONDS = 3600


class Batches:
    def __init__(self, location: str, settings: RouterSettings) -> None:
        self.storage = Storage(location, settings.cluster)
        self.claims = Claims(self.storage)
        self.files = Files(self.storage, settings, self._running_bytes)

    async def create(
        self, caller: Caller, prefix: str, window_seconds: int, content: IO[bytes] | None = None, **fields: Any
    ) -> Batch:
        """The batch gets a copy of its input, which is `content` or else the file of `input_file_id`."""
        now = time.time()
        batch = Batch(
            id=new_id(prefix),
            owner=caller.name,
            credential=caller.credential,
            created_at=now,
            expires_at=now + window_seconds,
            **fields,
        )
        if sum(each.owner == batch.owner for each in self.claims.batches) >= _MOST_OPEN:
            raise RequestError(429, f"a key may have {_MOST_OPEN:,} batches that have not ended", retry_after=60)
        await self.files.require_room(batch.owner, batch.input_bytes)
        if content:
            await self.storage.put(input_path(batch.id), content)
        else:
            try:
                await self.storage.copy(content_path(batch.owner, batch.input_file_id), input_path(batch.id))
            except FileNotFoundError:
                raise no_such_file(batch.input_file_id, "input_file_id") from None
        await BatchLog(self.storage, batch).begin()
        await self.files.catalog.save_if_new(batch)  # another router may have ended it already
        self.claims.note(batch)
        return batch

    async def find(self, owner: str, id: str, prefix: str) -> Batch:
        batch = await self.files.catalog.load(owner, id) if id.startswith(prefix) else None
        if isinstance(batch, Batch) and (batch := await self.latest(batch)):
            return batch
        raise RequestError(404, f"No batch found with id '{id[:256]}'.", param="batch_id")

    async def latest(self, record: Batch) -> Batch | None:
        """A record is the batch's first state or its last. Those between are in its log."""
        if record.has_ended:
            return record
        batch = await BatchLog(self.storage, await read_lease(self.storage, record.id) or record).catch_up()
        # The last state is saved before the log is deleted, which may have happened meanwhile.
        if not isinstance(again := await self.files.catalog.load(record.owner, record.id), Batch):
            return None
        # If a client saw the end sooner and deleted the batch, that save would bring it back.
        return again if again.has_ended else batch.before_end()

    async def cancel(self, batch: Batch) -> Batch:
        """Changes nothing if the batch is past the point where it could be cancelled."""
        log = BatchLog(self.storage, batch)
        try:
            await log.append(lambda now: now.entering(Status.CANCELLING) if now.may_enter(Status.CANCELLING) else None)
        except Lost:
            return await self.find(batch.owner, batch.id, "")
        if not log.batch.claim:  # otherwise its router renews the lease
            await log.renew_lease()
            self.claims.note(log.batch)
        return log.batch

    async def keep_sweeping(self) -> None:
        while True:
            with contextlib.suppress(StorageFailed):
                await self.sweep()
            await asyncio.sleep(_SWEEP_SECONDS * random.uniform(0.5, 1.5))

    async def sweep(self) -> None:
        """Deletes what has expired, and what a router left behind when it died."""
        for owner in await self.storage.folders("callers"):
            with contextlib.suppress(StorageFailed):  # for this caller only
                await self.files.catalog.delete_expired(owner)
        for id in filter(is_id, await self.storage.folders("work")):
            if age_of(id) > ORPHAN_SECONDS and await self.storage.size(lease_path(id)) is None:
                await self.storage.delete_folder(f"work/{id}")
        await self.storage.delete_drafts()

    def _running_bytes(self, owner: str) -> int:
        """Leaves out a batch whose results are being copied into its files, where they count."""
        running = (each for each in self.claims.batches if each.owner == owner and (each.unanswered or not each.total))
        return sum(each.input_bytes + each.answer_bytes for each in running)
