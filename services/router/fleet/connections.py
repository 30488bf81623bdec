"""A connection to each worker that a router knows of, filed in the fleet of the version that it reports."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable

from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.common.tls import Certificates
from baton.router.fleet.connection import Connection
from baton.router.fleet.membership import Fleet
from baton.v1.worker_pb2 import WatchResponse

_FORGET_SECONDS = 10.0


class Connections:
    def __init__(self, router_id: str, settings: RouterSettings, fleet_of: Callable[[WatchResponse], Fleet]) -> None:
        """`fleet_of` takes a worker's report, which names no model if the worker has not answered yet."""
        self._router_id = router_id
        self._settings = settings
        self._tls = Certificates.of_cluster(settings.cluster_tls)
        self._fleet_of = fleet_of
        self._tasks = Tasks()
        self._workers: dict[str, Connection] = {}  # by address
        self._fleets: dict[Connection, Fleet] = {}
        self._running: dict[Connection, asyncio.Task[None]] = {}

    def set_members(self, addresses: Iterable[str]) -> None:
        """A worker that still answers stays, whatever Redis says."""
        members = {*addresses, *self._settings.workers}
        for address in members - self._workers.keys():
            taken = {worker.load.view.slot for worker in self._workers.values()}
            slot = next(slot for slot in itertools.count() if slot not in taken)
            worker = Connection(address, slot, self._router_id, self._settings, self._tls, self._on_report)
            self._workers[address], self._running[worker] = worker, self._tasks.supervise(worker.run)
            self._file(worker)
        for address in self._workers.keys() - members:
            worker = self._workers[address]
            if worker.state == "dead" and time.monotonic() - worker.lost_at > _FORGET_SECONDS:
                self._running.pop(worker).cancel()
                self._tasks.spawn(worker.close())
                self._fleets.pop(worker).forget(worker)
                del self._workers[address]

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(worker.close() for worker in self._workers.values()))

    def _on_report(self, worker: Connection) -> None:
        self._file(worker).take_report(worker)

    def _file(self, worker: Connection) -> Fleet:
        """Puts the worker in its version's fleet. A dead worker stays where it was."""
        old = self._fleets.get(worker)
        fleet = old if old and worker.state == "dead" else self._fleet_of(worker.report)
        if fleet is not old:
            if old:
                old.forget(worker)
            self._fleets[worker], fleet.workers[worker.address] = fleet, worker
        return fleet
