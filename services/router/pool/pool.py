"""All that a router holds for one version of a model."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from baton.common.service_tier import ServiceTier
from baton.common.settings import RouterSettings
from baton.frontend.interface import ApiLayer
from baton.router.fleet.membership import Fleet
from baton.router.metrics import VllmSeries
from baton.router.pool.adapters import Adapters
from baton.router.pool.flex_queue import FlexQueue
from baton.router.pool.mixes import Mixes
from baton.router.pool.outcomes import Outcomes
from baton.router.pool.queue import Queue
from baton.router.pool.suspects import Suspects
from baton.state.adapters import StoredAdapters
from baton.state.quarantine import Quarantine
from baton.state.store import Store
from baton.v1.types_pb2 import Adapter, EngineInfo, Fingerprint
from baton.v1.worker_pb2 import WatchResponse

_IN_USE_SECONDS = 60  # longer than the time between two scrapes


class Served(NamedTuple):
    """What a pool has once its API layer has loaded, which takes seconds."""

    api: ApiLayer
    adapters: Adapters
    mixes: Mixes


class Pool:
    def __init__(
        self,
        report: WatchResponse,
        settings: RouterSettings,
        store: Store,
        quarantine: Quarantine,
        *,
        is_first: bool = False,
    ) -> None:
        """`report` is its first worker's. The first pool has the API layer that the router loads at its start."""
        self.model, self.rollout, self.lineage = report.model, report.rollout, report.lineage
        self.reported_names = tuple(report.model_names) or (report.model,)
        self.version = ""  # until a worker has loaded
        self.last_report = -math.inf  # when a live worker last reported
        self.siblings: list[Pool] = []  # the model's other versions
        self.is_proven = is_first  # it has answered a test request, or needs none
        self.is_accepted = False  # this router or another has put its workers to use
        self.calls: set[Callable[[], None]] = set()  # one for each open call, to say that the version was replaced
        self.held_calls = Counter[ServiceTier]()  # they wait until this pool, or another version, may take them
        self.outcomes = Outcomes()
        self.served: Served | None = None
        self.series: VllmSeries | None = None
        self.problem: str | None = None  # why its API layer did not load, or its test request failed
        self._is_first = is_first
        # Under `baton up` a lineage is the model's first source, while updates may give two models the same source.
        owner = self.lineage if settings.traffic_file and self.lineage else self.model
        self._stored_adapters = StoredAdapters(store, owner, is_first=is_first)
        self.suspects = Suspects(settings.max_crashes, quarantine)
        self.fleet = Fleet(self)
        self.queue = Queue(self.fleet, settings, self.suspects)
        self.flex_queue = FlexQueue(self.fleet, settings, self.suspects, self.queue)

    @property
    def api(self) -> ApiLayer | None:
        return self.served.api if self.served else None

    @property
    def name(self) -> str:
        return self.served.api.model_names[0] if self.served else self.reported_names[0]

    @property
    def title(self) -> str:
        return f"version {self.version} of {self.name}" if self.version else self.name

    @property
    def has_workers(self) -> bool:
        """Workers that have never answered are filed in the first pool, and do not count."""
        return any(worker.report.model for worker in self.fleet.workers.values())

    @property
    def is_awaited(self) -> bool:
        """Whether --await-model names it."""
        return self.queue.awaits_workers

    @property
    def is_in_use(self) -> bool:
        last_entered_at = max(self.queue.last_entered_at, self.flex_queue.last_entered_at)
        return bool(self.calls or self.held_calls.total()) or time.monotonic() - last_entered_at < _IN_USE_SECONDS

    @property
    def is_superseded(self) -> bool:
        """Whether another version has outlived this one's workers."""
        has_outlived = (each.is_proven and each.last_report > self.last_report for each in self.siblings)
        return any(has_outlived) and all(worker.state == "dead" for worker in self.fleet.workers.values())

    @property
    def engines(self) -> list[EngineInfo]:
        return [each.report.info for each in self.fleet.workers.values() if each.report.HasField("info")]

    @property
    def available_workers(self) -> int:
        return len(self.fleet.available) if self.served and self.is_proven else 0

    @property
    def has_other_version(self) -> bool:
        return any(each.available_workers for each in self.siblings)

    @property
    def predecessors(self) -> list["Pool"]:
        """The versions that the cluster has in use, as long as this one is not."""
        return [] if self.is_accepted else [each for each in self.siblings if each.is_accepted and each.engines]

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
        api.name_version(self.version)
        for worker in list(self.fleet.workers.values()):
            self.fleet.pause(worker)  # so that it is checked against the new fingerprint
            self.fleet.take_report(worker)

    def name_version(self, version: str) -> None:
        self.version = version
        if self.api:
            self.api.name_version(version)

    def accept(self) -> None:
        self.is_accepted = True
        self.fleet.accept_workers()

    def pass_test(self) -> None:
        self.is_proven = self.is_accepted = True
        for each in (self, *self.siblings):  # so that the versions are compared over the same time
            each.outcomes = Outcomes()

    def join_siblings(self) -> None:
        """Versions with one name share vLLM's series, which have no label for a version."""
        namesakes = (each.series for each in self.siblings if each.name == self.name)
        self.series = self.series and next(filter(None, namesakes), self.series)
        self.take_adapters()

    def take_adapters(self) -> None:
        for sibling in self.siblings:
            if self.served and sibling.served:
                self.served.adapters.take_from(sibling.served.adapters)

    def on_report(self) -> None:
        if not self.is_accepted:
            reports = (worker.report for worker in self.fleet.workers.values())
            self.is_accepted = any(each.HasField("info") and not each.awaits_acceptance for each in reports)
            # A router that starts during an update has the new version as its own model, and must test it all the same.
            for pool in (self, *self.siblings):
                if pool.predecessors and pool.engines:
                    pool.is_proven = False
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
