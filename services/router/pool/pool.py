"""All that a router holds for one model."""

from collections.abc import Collection
from typing import NamedTuple

from baton.common.settings import RouterSettings
from baton.frontend.interface import ApiLayer
from baton.router.fleet.membership import Fleet
from baton.router.metrics import VllmSeries
from baton.router.pool.adapters import Adapters
from baton.router.pool.mixes import Mixes
from baton.router.pool.queue import Queue
from baton.router.pool.suspects import Suspects
from baton.state.adapters import StoredAdapters
from baton.state.quarantine import Quarantine
from baton.state.store import Store
from baton.v1.types_pb2 import Adapter, EngineInfo, Fingerprint


class Served(NamedTuple):
    """What a pool has once its API layer has loaded, which takes seconds."""

    api: ApiLayer
    adapters: Adapters
    mixes: Mixes


class Pool:
    def __init__(self, model: str, settings: RouterSettings, store: Store, quarantine: Quarantine) -> None:
        self.model = model
        self.served: Served | None = None
        self.series: VllmSeries | None = None
        self.problem: str | None = None  # why its API layer did not load
        self._is_first = model == settings.model
        self._stored_adapters = StoredAdapters(store, model, is_first=self._is_first)
        self.suspects = Suspects(settings.max_crashes, quarantine)
        self.fleet = Fleet(self)
        self.queue = Queue(self.fleet, settings, self.suspects)

    @property
    def api(self) -> ApiLayer | None:
        return self.served.api if self.served else None

    @property
    def name(self) -> str:
        return self.served.api.model_names[0] if self.served else self.model

    @property
    def engines(self) -> list[EngineInfo]:
        return [each.report.info for each in self.fleet.workers.values() if each.report.HasField("info")]

    @property
    def available_workers(self) -> int:
        return len(self.fleet.usable) + len(self.fleet.resting) if self.served else 0

    @property
    def fingerprint(self) -> Fingerprint | None:
        if self.served:
            return self.served.api.fingerprint
        return Fingerprint() if self._is_first else None

    @property
    def loaded_adapters(self) -> Collection[Adapter]:
        return self.served.adapters.loaded.values() if self.served else ()

    def start(self, api: ApiLayer) -> None:
        adapters = Adapters(api, self.fleet, self._stored_adapters)
        self.served, self.problem = Served(api, adapters, Mixes(adapters, self.fleet)), None
        self.series = VllmSeries(self.name, api.histogram_buckets) if api.histogram_buckets else None
        for worker in list(self.fleet.workers.values()):
            self.fleet.pause(worker)  # so that it is checked against the new fingerprint
            self.fleet.take_report(worker)

    def on_report(self) -> None:
        api = self.api
        if (
            api
            and api.needs_tasks
            and (tasks := next(filter(None, (each.pooling_tasks for each in self.engines)), None))
        ):
            api.take_tasks(tasks)
        self.queue.advance()

    async def close(self) -> None:
        await self.fleet.close()
