"""Watches the leases of all batches that have not ended, and runs those that no other router does."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from baton.common.tasks import Tasks, wait_at_most
from baton.router.batches.catalog import is_id
from baton.router.batches.log import BatchLog, read_lease
from baton.router.batches.records import Batch, Status
from baton.router.batches.run import BatchRun
from baton.router.batches.sender import lines_due, why_stop
from baton.router.batches.shared import Shared
from baton.router.batches.storage import Storage, StorageFailed

LEASE_SECONDS = 10.0
SCAN_SECONDS = 1.0
# Of one caller's batches, on one router. As many more may send once they are late, and one is checked or ended.
MOST_SENDING = 4


@dataclass(slots=True)
class _Lease:
    batch: Batch
    version: object
    since: float  # by this router's clock, so that the routers' clocks need not agree


class Claims:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._leases: dict[str, _Lease] = {}
        self._runs: dict[str, BatchRun] = {}
        self._should_scan = asyncio.Event()

    @property
    def batches(self) -> list[Batch]:
        """The whole cluster's batches that have not ended, as they were a few seconds ago at most."""
        latest = (self._runs[id].batch if id in self._runs else lease.batch for id, lease in self._leases.items())
        return [batch for batch in latest if not batch.has_ended]

    def note(self, batch: Batch) -> None:
        """Takes a batch that this router has just created or cancelled."""
        self._leases.setdefault(batch.id, _Lease(batch, None, time.monotonic()))
        self._should_scan.set()

    async def keep_claiming(self, shared: Shared) -> None:
        tasks = Tasks()
        try:
            while True:
                self._should_scan.clear()
                with contextlib.suppress(StorageFailed):
                    await self._read_leases(shared.router_id)
                    for lease in sorted(self._leases.values(), key=lambda lease: lease.batch.expires_at):
                        with contextlib.suppress(StorageFailed):  # for this batch only
                            if lease.batch.id not in self._runs and (run := await self._claimable(shared, lease)):
                                self._runs[lease.batch.id] = run
                                tasks.spawn(self._run(run))
                await wait_at_most(self._should_scan, SCAN_SECONDS)
        finally:
            await tasks.close()

    async def _run(self, run: BatchRun) -> None:
        try:
            await run.run()
        finally:
            del self._runs[run.batch.id]
            self._leases[run.batch.id] = _Lease(run.batch, None, time.monotonic())
        if run.batch.has_ended:  # another of its caller's may start
            self._should_scan.set()

    async def _read_leases(self, router_id: str) -> None:
        gone = set(self._leases)
        async for each in self._storage.listed("leases"):
            id, version = each["path"].rpartition("/")[2], (each["e_tag"], each["last_modified"])
            known = self._leases.get(id)
            is_new = is_id(id) and not (known and known.version == version)
            with contextlib.suppress(StorageFailed):  # for this batch only
                if is_new and (batch := await read_lease(self._storage, id)):
                    is_from_before_restart = not known and batch.router == router_id
                    self._leases[id] = _Lease(batch, version, time.monotonic() - LEASE_SECONDS * is_from_before_restart)
            gone.discard(id)
        for id in gone:
            del self._leases[id]

    async def _claimable(self, shared: Shared, lease: _Lease) -> BatchRun | None:
        batch = lease.batch
        if batch.claim and time.monotonic() - lease.since < LEASE_SECONDS:
            return None
        others = [
            run.may_send for run in self._runs.values() if run.batch.owner == batch.owner and not run.batch.has_ended
        ]
        has_key = shared.find_caller(batch.owner, batch.credential) is not None
        is_late = lines_due(batch) > batch.total - batch.unanswered
        may_send = has_key and others.count(True) < MOST_SENDING * (2 if is_late else 1)
        needs_no_worker = batch.status is not Status.IN_PROGRESS or why_stop(batch) or not batch.unanswered
        if not (may_send or (needs_no_worker and all(others))):
            return None
        log = BatchLog(self._storage, batch)
        if not await log.exists():  # its router died while it deleted the log
            await log.delete()
            return None
        if (await log.catch_up()).claim != batch.claim:  # another router has just claimed it, and gets its time
            lease.batch, lease.since = log.batch, time.monotonic()
            return None
        return BatchRun(shared, log, may_send=may_send)
