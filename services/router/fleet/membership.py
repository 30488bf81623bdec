"""The workers of one version of a model, and which of them take work."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from typing import Protocol

import grpc
from google.protobuf.message import Message

from baton.common.fingerprint import log_difference
from baton.common.tasks import Tasks, wait_at_most
from baton.common.token_log import LOG_VERSION
from baton.router.fleet.connection import Connection
from baton.scheduling.holdings import Directory, Holdings
from baton.scheduling.views import Snapshot
from baton.v1 import types_pb2 as pb
from baton.v1.worker_pb2 import AcceptRequest, ConnectRequest, FinishRequest, LoadAdapterRequest, WakeRequest

logger = logging.getLogger(__name__)

_CALL_SECONDS = 5.0
_RANKS_SECONDS = 2.0  # more than lies between the reports of two ranks that became ready together
ADAPTER_SECONDS = 120


class Model(Protocol):
    """What a fleet serves."""

    @property
    def fingerprint(self) -> pb.Fingerprint | None:
        """The fields of the fingerprint that the router knows, or None while it cannot serve the model."""

    @property
    def loaded_adapters(self) -> Collection[pb.Adapter]: ...

    @property
    def has_other_version(self) -> bool:
        """Whether another version of the model takes requests."""

    def on_report(self) -> None: ...


class Fleet:
    def __init__(self, model: Model) -> None:
        self.workers: dict[str, Connection] = {}  # by address
        self.usable: dict[int, Connection] = {}  # by slot
        self.leaving: dict[int, Connection] = {}  # by slot: draining workers, whose caches can still be fetched
        self.snapshot = Snapshot(())
        self.directory = Directory()
        # Flex work has pending blocks of its own, as no other request may wait for them. It uses no tier.
        self.flex_directory = Directory(self.directory.cached)
        self.refusals: dict[Connection, str] = {}
        self._model = model
        self._tasks = Tasks()
        self._introduced: dict[Connection, str] = {}  # the incarnation that each worker's peers have been told of
        self._introducing: set[Connection] = set()
        self._arriving: dict[str, tuple[set[Connection], asyncio.Event]] = {}  # by `lock_step_id`
        self._telling: set[tuple[Connection, str]] = set()  # the calls of `_tell` that are on their way

    @property
    def resting(self) -> list[Connection]:
        """Workers that sleep, or are waking."""
        workers = self.workers.values()
        return [
            worker for worker in workers if worker.state in ("sleeping", "loading") and worker.report.HasField("info")
        ]

    @property
    def available(self) -> list[Connection]:
        """Workers for new requests. One that drains is usable only for those that its version has already."""
        return [worker for worker in self.usable.values() if worker.state != "draining"] + self.resting

    def look_up(self, hashes: Sequence[int], tokens: int, *, is_flex: bool = False) -> Holdings:
        """Returns how much of a prompt each worker has cached. The last token is left out, as it is always computed."""
        shape, directory = self.snapshot.usual_cache, self.flex_directory if is_flex else self.directory
        return directory.look_up(hashes[: (tokens - 1) // shape.block_size], shape.hit_blocks)

    def forget(self, worker: Connection) -> None:
        """Removes a worker that is dead, or has loaded another version."""
        del self.workers[worker.address]
        self._file(worker, None)
        self.refusals.pop(worker, None)
        for index in (self.directory.cached, self.directory.stored):
            index.clear(worker.load.view.slot)
        self._introduced.pop(worker, None)

    def wake(self) -> None:
        for worker in self.workers.values():
            if worker.state == "sleeping":
                self._tell(worker, "Wake", WakeRequest())

    def accept_workers(self) -> None:
        for worker in self.available:
            if worker.report.awaits_acceptance and self._is_compatible(worker):  # one that rests may be unchecked
                self._tell(worker, "Accept", AcceptRequest())

    def pause(self, worker: Connection) -> None:
        """Gives the worker no work until its next report."""
        self._file(worker, self.leaving if worker.state == "draining" else None)

    def count_transfer_fault(self, ends: Sequence[Connection]) -> None:
        """Counts a failed transfer against both ends. A later success, or the other end's death, clears a worker."""
        for worker, partner in zip(ends, reversed(ends), strict=True):
            if partner.state != "dead" and worker.load.count_transfer_fault(partner.address):
                logger.warning("Worker %s is set aside from hand-offs, as they keep failing", worker.id)

    async def close(self) -> None:
        await self._tasks.close()

    def take_report(self, worker: Connection) -> None:
        self._apply_report(worker)
        self._model.on_report()

    def _apply_report(self, worker: Connection) -> None:
        report, slot = worker.report, worker.load.view.slot
        for index, name in ((self.directory.cached, "cache_events"), (self.directory.stored, "tier_events")):
            events = getattr(report, name)
            if events.cleared:
                index.clear(slot)
            index.remove(slot, events.removed)
            self.directory.evictions.add(events.removed)
            index.store(slot, events.stored)
            events.Clear()
        self.directory.settle(slot)
        self.flex_directory.settle(slot)

        if worker.state == "dead":
            self.refusals.pop(worker, None)
            for peer in self.workers.values():
                peer.load.forgive_faults_with(worker.address)
        introduced = self._introduced.get(worker) == report.info.incarnation
        was_checked = introduced and slot in self.usable
        acceptable = worker.state == "ready" and (was_checked or self._is_compatible(worker))
        if acceptable and not introduced and worker not in self._introducing:
            self._introducing.add(worker)
            self._tasks.spawn(self._introduce(worker))
        ranks = self._ranks_with(worker)
        if any(rank.state == "draining" for rank in ranks):
            self._follow_drain(worker, ranks)
        else:
            self._file(worker, self.usable if acceptable and introduced else None)
            if worker.load.is_crowded:
                worker.move_newest_stream()

    def _follow_drain(self, worker: Connection, ranks: Sequence[Connection]) -> None:
        """Streams move to the workers that stay. If none does, a version that is being replaced ends on these."""
        is_replaced = worker.report.is_finishing or self._model.has_other_version
        if is_replaced and worker.state == "draining" and not worker.report.is_finishing:
            self._tell(worker, "Finish", FinishRequest())
        are_last = is_replaced and all(each in ranks for each in self.available)
        # They drain together. A stream that moved to one whose report is still on its way would be refused there.
        for rank in ranks:
            is_known = self._introduced.get(rank) == rank.report.info.incarnation
            group = self.usable if are_last and rank.report.is_finishing else self.leaving
            self._file(rank, group if is_known and rank.state in ("ready", "draining") else None)
        if not are_last:
            worker.move_all_jobs()

    def _ranks_with(self, worker: Connection) -> list[Connection]:
        """The worker, and those that step with it."""
        name = worker.report.info.lock_step_id
        return [each for each in self.workers.values() if each.report.info.lock_step_id == name] if name else [worker]

    def _file(self, worker: Connection, under: dict[int, Connection] | None) -> None:
        slot, groups = worker.load.view.slot, (self.usable, self.leaving)
        if all((slot in group) == (group is under) for group in groups):
            return
        for group in groups:
            group.pop(slot, None)
        if under is not None:
            under[slot] = worker
        self.snapshot = Snapshot(*([each.load.view for each in group.values()] for group in groups))

    def _is_compatible(self, worker: Connection) -> bool:
        theirs, ours = worker.report.info.fingerprint, self._model.fingerprint
        if ours is None:
            return False
        peer = next((peer for peer in (*self._introducing, *self.usable.values()) if peer.state == "ready"), worker)
        why = log_difference(theirs, ours, partial=True) or log_difference(theirs, peer.report.info.fingerprint)
        if worker.report.info.log_version < LOG_VERSION:
            why = "release of Baton is older than this router's"
        if why is None:
            self.refusals.pop(worker, None)
        elif self.refusals.get(worker) != why:
            logger.error("Worker %s is refused: its %s", worker.id, why)
            self.refusals[worker] = why
        return why is None

    async def _introduce(self, worker: Connection) -> None:
        """Connects a new engine to its peers and loads its adapters, so that no request pays for that."""
        incarnation = worker.report.info.incarnation
        known = (*self._introducing, *self.usable.values())
        peers = [peer for peer in known if peer.state == "ready" and peer is not worker]
        pairs = [pair for peer in peers for pair in ((worker, peer), (peer, worker))]
        connections = [
            reader.control.Connect(
                ConnectRequest(worker_address=holder.address, kv_endpoint=holder.report.info.kv_endpoint),
                timeout=_CALL_SECONDS,
                metadata=reader.metadata,
            )
            for reader, holder in pairs
            if reader.load.view.may_ever_read(holder.load.view)
        ]
        loads = [
            worker.control.LoadAdapter(
                LoadAdapterRequest(adapter=adapter), timeout=ADAPTER_SECONDS, metadata=worker.metadata
            )
            for adapter in self._model.loaded_adapters
        ]
        try:
            # What fails here is done again by the first request that needs it.
            await asyncio.gather(*connections, *loads, return_exceptions=True)
            await self._wait_for_other_ranks(worker)
        finally:
            self._introducing.discard(worker)
        if self.workers.get(worker.address) is worker:
            self._introduced[worker] = incarnation
            self._apply_report(worker)
            await asyncio.sleep(0)  # the other ranks are filed meanwhile
            self._model.on_report()

    async def _wait_for_other_ranks(self, worker: Connection) -> None:
        """Ranks that step together take work from the same moment, or the first would get all that has waited."""
        if not (name := worker.report.info.lock_step_id):
            return
        arrived, is_whole = self._arriving.setdefault(name, (set(), asyncio.Event()))
        arrived.add(worker)
        if len(arrived) >= worker.report.group.size:
            is_whole.set()
        await wait_at_most(is_whole, _RANKS_SECONDS)
        self._arriving.pop(name, None)

    def _tell(self, worker: Connection, method: str, request: Message) -> None:
        """The worker's reports show whether it has heard, so callers repeat a call that fails."""

        async def call() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await getattr(worker.control, method)(request, timeout=_CALL_SECONDS, metadata=worker.metadata)
            self._telling.discard((worker, method))

        if (worker, method) not in self._telling:
            self._telling.add((worker, method))
            self._tasks.spawn(call())
