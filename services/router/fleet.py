"""The workers that a router knows, and which of them take work."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import grpc

from baton.common.fingerprint import log_difference
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.token_log import LOG_VERSION
from baton.router.link import Link
from baton.router.placement import Snapshot
from baton.router.prefix_index import Match, PrefixIndex
from baton.v1 import types_pb2 as pb
from baton.v1.worker_pb2 import ConnectRequest, LoadAdapterRequest, WakeRequest

logger = logging.getLogger(__name__)

_FORGET_SECONDS = 10.0
_CALL_SECONDS = 5.0
ADAPTER_SECONDS = 120


class Fleet:
    def __init__(self, router_id: str, settings: RouterSettings) -> None:
        self.links: dict[str, Link] = {}  # by address
        self.usable: dict[int, Link] = {}  # by slot
        self.snapshot = Snapshot(())
        self.index = PrefixIndex()
        self.refusals: dict[Link, str] = {}
        self.expected = pb.Fingerprint()  # the fields that the router itself knows
        self.adapters: Collection[pb.Adapter] = ()
        self.on_change: Callable[[], None] = lambda: None
        self._router_id = router_id
        self._settings = settings
        self._tasks = Tasks()
        self._running: dict[Link, asyncio.Task[None]] = {}
        self._introduced: dict[Link, str] = {}  # the incarnation that each worker's peers have been told of
        self._introducing: set[Link] = set()
        self._waking: set[Link] = set()

    @property
    def resting(self) -> list[Link]:
        """Workers that sleep, or are waking."""
        links = self.links.values()
        return [link for link in links if link.state in ("sleeping", "loading") and link.report.HasField("info")]

    def match(self, block_hashes: Callable[[int], Sequence[int]], tokens: int) -> Match:
        """What the workers hold of a prompt, but for its last token, which is always computed."""
        shape = self.snapshot.usual_cache
        return self.index.match(block_hashes(shape.block_size)[: (tokens - 1) // shape.block_size], shape.hit_blocks)

    def set_members(self, addresses: Iterable[str]) -> None:
        """A worker that still answers stays, whatever Redis says."""
        members = {*addresses, *self._settings.workers}
        for address in members - self.links.keys():
            taken = {link.load.view.slot for link in self.links.values()}
            slot = next(slot for slot in itertools.count() if slot not in taken)
            link = self.links[address] = Link(address, slot, self._router_id, self._settings, self._on_report)
            self._running[link] = self._tasks.supervise(link.run)
        for address in self.links.keys() - members:
            link = self.links[address]
            if link.state == "dead" and time.monotonic() - link.lost_at > _FORGET_SECONDS:
                self._running.pop(link).cancel()
                self._tasks.spawn(link.close())
                self._introduced.pop(link, None)
                del self.links[address]

    def wake(self) -> None:
        for link in self.links.values():
            if link.state == "sleeping" and link not in self._waking:
                self._waking.add(link)
                self._tasks.spawn(self._wake(link))

    def pause(self, link: Link) -> None:
        """Gives a worker no work until its next report, as it has just failed or refused some."""
        self._set_usable(link, False)

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(link.close() for link in self.links.values()))

    def _on_report(self, link: Link) -> None:
        report, slot = link.report, link.load.view.slot
        if report.cache_events.cleared:
            self.index.clear(slot)
        self.index.remove(slot, report.cache_events.removed)
        self.index.store(slot, report.cache_events.stored)
        report.ClearField("cache_events")

        if link.state == "dead":
            self.refusals.pop(link, None)
            for peer in self.links.values():
                peer.load.forgive_faults_with(link.address)
        acceptable = link.state == "ready" and self._is_compatible(link)
        introduced = self._introduced.get(link) == report.info.incarnation
        if acceptable and not introduced and link not in self._introducing:
            self._introducing.add(link)
            self._tasks.spawn(self._introduce(link))
        self._set_usable(link, acceptable and introduced)
        if link.state == "draining":
            link.move_streams()
        self.on_change()

    def _set_usable(self, link: Link, usable: bool) -> None:
        slot = link.load.view.slot
        if usable == (slot in self.usable):
            return
        if usable:
            self.usable[slot] = link
        else:
            del self.usable[slot]
        self.snapshot = Snapshot(each.load.view for each in self.usable.values())

    def _is_compatible(self, link: Link) -> bool:
        theirs = link.report.info.fingerprint
        peer = next((peer for peer in (*self._introducing, *self.usable.values()) if peer.state == "ready"), link)
        why = log_difference(theirs, self.expected, partial=True) or log_difference(
            theirs, peer.report.info.fingerprint
        )
        if link.report.info.log_version < LOG_VERSION:
            why = "release of Baton is older than this router's"
        if why is None:
            self.refusals.pop(link, None)
        elif self.refusals.get(link) != why:
            logger.error("Worker %s is refused: its %s", link.id, why)
            self.refusals[link] = why
        return why is None

    async def _introduce(self, link: Link) -> None:
        """Connects a new engine to its peers and loads its adapters, so that no request pays for that."""
        incarnation = link.report.info.incarnation
        known = (*self._introducing, *self.usable.values())
        peers = [peer for peer in known if peer.state == "ready" and peer.report.role != link.report.role]
        pairs = [(link, peer) if link.report.role == "generation" else (peer, link) for peer in peers]
        connections = [
            reader.control.Connect(
                ConnectRequest(worker_address=holder.address, kv_endpoint=holder.report.info.kv_endpoint),
                timeout=_CALL_SECONDS,
                metadata=reader.metadata,
            )
            for reader, holder in pairs
            if reader.load.view.can_read(holder.load.view)
        ]
        loads = [
            link.control.LoadAdapter(
                LoadAdapterRequest(adapter=adapter), timeout=ADAPTER_SECONDS, metadata=link.metadata
            )
            for adapter in self.adapters
        ]
        try:
            # What fails here is done again by the first request that needs it.
            await asyncio.gather(*connections, *loads, return_exceptions=True)
        finally:
            self._introducing.discard(link)
        self._introduced[link] = incarnation
        self._on_report(link)

    async def _wake(self, link: Link) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            await link.control.Wake(WakeRequest(), timeout=_CALL_SECONDS, metadata=link.metadata)
        self._waking.discard(link)
