"""The models of a router, with a pool for each version. A further model's lasts while it has workers."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from baton.common.errors import RequestError, StartError
from baton.common.model_names import names_in_flags
from baton.common.service_tier import ServiceTier
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks, in_daemon_thread
from baton.common.traffic import Traffic
from baton.frontend.interface import ApiLayer, WorkerFlags
from baton.router.fleet.membership import Fleet
from baton.router.pool.names import are_one_model, model_names, owners
from baton.router.pool.pool import Pool, Served
from baton.state.quarantine import Quarantine
from baton.state.store import Store
from baton.v1.worker_pb2 import WatchResponse

logger = logging.getLogger(__name__)

# Takes a model's name, and its workers' flags. They are None where the router's own flags describe the model.
LoadApi = Callable[[str, WorkerFlags | None], ApiLayer]

_MOST_POOLS = 256  # the workers of any more join the first pool's fleet, which refuses them
RETRY_SECONDS = 30.0


class Pools:
    def __init__(self, settings: RouterSettings, store: Store, load_api: LoadApi) -> None:
        self.settings = settings
        self.traffic = Traffic()
        self._store = store
        self._load_api = load_api
        self._quarantine = Quarantine(store, settings.retention_seconds)
        self._tasks = Tasks()
        self._loading = asyncio.Lock()  # vLLM's registries are not made for two threads
        own = WatchResponse(model=settings.model, rollout=settings.rollout or "", lineage=settings.lineage or "")
        self.first = Pool(own, settings, store, self._quarantine, is_first=True)
        self._pools = [self.first]

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def held_calls(self, tier: ServiceTier) -> int:
        return sum(pool.held_calls[tier] for pool in self)

    @property
    def offered(self) -> list[Pool]:
        """The first model, then the others by name, so that the order in which workers joined does not count."""
        return [pool for pool in self._pools if not self._is_unwanted(pool)] or self._pools

    def is_updating(self, pool: Pool) -> bool:
        """Whether `baton up` gives the shares of the model's versions."""
        return pool.lineage in self.traffic.shares

    def is_held(self, pool: Pool) -> bool:
        """Whether `baton up` keeps requests from every version, while it replaces the model's only worker."""
        return self.is_updating(pool) and not any(self.traffic.shares[pool.lineage].values())

    def accept_workers(self) -> None:
        """Waits for workers that have not answered yet, as they may have a version against which to test the others."""
        since = time.monotonic() - self.settings.hang_seconds
        if any(not worker.report.model and worker.lost_at > since for worker in self.first.fleet.workers.values()):
            return
        for pool in self:
            if pool.available_workers and not pool.predecessors:
                pool.accept()

    def may_serve(self, pool: Pool) -> bool:
        return not self.is_updating(pool) or bool(self.traffic.shares[pool.lineage].get(pool.rollout))

    def shares(self, versions: Sequence[Pool]) -> dict[Pool, float]:
        """Divides new requests among those versions that can take them: as `baton up` says, or else by workers."""
        weights = {pool: float(pool.available_workers) for pool in versions if self.may_serve(pool)}
        weights = {pool: workers for pool, workers in weights.items() if workers}
        for pool, workers in (counts := dict(weights)).items():
            if self.is_updating(pool):
                of_rollout = sum(count for other, count in counts.items() if other.rollout == pool.rollout)
                weights[pool] = self.traffic.shares[pool.lineage][pool.rollout] * workers / of_rollout
        return {pool: weight / sum(weights.values()) for pool, weight in weights.items()}

    def fleet_of(self, report: WatchResponse) -> Fleet:
        """A worker that is loading has no version yet, and is filed with the latest one that it may turn out to be."""
        if not report.model:
            return self.first.fleet
        alike = [pool for pool in self._pools if pool.model == report.model and pool.rollout == report.rollout]
        fitting = [pool for pool in alike if not report.version or pool.version in ("", report.version)]
        if not fitting and len(self._pools) >= _MOST_POOLS:
            return self.first.fleet
        pool = fitting[-1] if fitting else self._add(report)
        if report.version and not pool.version:
            pool.name_version(report.version)
        pool.last_report = time.monotonic()
        return pool.fleet

    def follow_versions(self) -> None:
        """Keeps the versions' adapters alike, and tells the calls of a version that has been replaced."""
        for pool in self:
            pool.take_adapters()
            is_replaced = pool.lineage in self.traffic.removed or self.shares(pool.siblings)
            if is_replaced and not pool.available_workers:
                for on_replaced in list(pool.calls):
                    on_replaced()

    def add_awaited(self) -> None:
        for awaited in self.settings.await_model:
            pool = self.first
            if awaited.model != pool.model:
                names = names_in_flags(awaited.model, awaited.flags).model
                report = WatchResponse(model=awaited.model, rollout=awaited.rollout, model_names=names)
                pool = self._add(report, list(awaited.flags))
            pool.queue.awaits_workers = pool.flex_queue.awaits_workers = True

    async def load_first(self) -> ApiLayer:
        return await in_daemon_thread(lambda: self._load_api(self.first.model, None))

    async def load_adapter(self, served: Served, name: str, path: str, *, replace: bool) -> None:
        async def check_name() -> None:
            await self._sync_adapters()
            mine = [pool for pool in self if pool.served is served]
            for other in owners(self.offered, name):
                if name in model_names(other) or not any(are_one_model(other, pool) for pool in mine):
                    whose = "the model" if name in model_names(other) else "an adapter of"
                    raise RequestError(400, f"the name {name!r} is taken by {whose} {other.name!r}", param="lora_name")

        await served.adapters.load(name, path, replace=replace, check_name=check_name)

    async def sync(self) -> None:
        """Takes up what other routers have put in Redis."""
        await self._sync_adapters()
        await self._quarantine.sync()

    async def close(self) -> None:
        await self._tasks.close()
        for pool in self:
            await pool.close()

    async def _sync_adapters(self) -> None:
        for pool in self:
            if pool.served:
                await pool.served.adapters.sync()

    def _is_unwanted(self, pool: Pool) -> bool:
        """Whether the pool was removed, has given way to another version, or is only the default of --model."""
        if pool.lineage in self.traffic.removed:
            return True
        if pool.siblings and pool.is_superseded and not (pool.is_awaited or self.is_updating(pool)):
            return True
        is_implied = pool is self.first and self.settings.is_model_implied
        return is_implied and not pool.has_workers and self._has_long_been_silent(pool)

    def _has_long_been_silent(self, pool: Pool) -> bool:
        return time.monotonic() - pool.last_report > self.settings.no_worker_seconds

    def _is_needed(self, pool: Pool) -> bool:
        """The latest version of the router's own model stays without workers, as the first one does."""
        has_work = pool.calls or pool.held_calls.total() or pool.queue.queued
        if pool.fleet.workers or has_work or pool.is_awaited or not self._has_long_been_silent(pool):
            return True
        if self.is_updating(pool):
            return pool.rollout in self.traffic.shares[pool.lineage]
        return pool in self.first.siblings and pool.is_proven and not pool.is_superseded

    def _add(self, report: WatchResponse, awaited_flags: list[str] | None = None) -> Pool:
        pool = Pool(report, self.settings, self._store, self._quarantine)
        self._arrange([*self._pools, pool])
        self._tasks.supervise(lambda: self._keep(pool, awaited_flags))
        return pool

    def _arrange(self, pools: Sequence[Pool]) -> None:
        """Call it whenever the pools or their names change."""
        for pool in pools:
            pool.siblings = [other for other in pools if other is not pool and are_one_model(pool, other)]
        own = self.first, *self.first.siblings
        self._pools = sorted(pools, key=lambda pool: "" if pool in own else pool.lineage or pool.model)

    async def _keep(self, pool: Pool, awaited_flags: list[str] | None) -> None:
        """Loads a pool's API layer with its workers' flags, and again when all of them have new flags."""
        flags: list[str] | None = None
        tried = time.monotonic()
        while self._is_needed(pool):
            theirs = [list(info.flags) for info in pool.engines]
            are_all_known = len(theirs) == len(pool.fleet.workers)
            if not (theirs or pool.served or awaited_flags is None):
                theirs = [awaited_flags]
            is_outdated = flags not in theirs and (are_all_known or not pool.served)
            if theirs and (is_outdated or (pool.problem and time.monotonic() - tried > RETRY_SECONDS)):
                await self._load(pool, flags := theirs[0])
                tried = time.monotonic()
            await asyncio.sleep(0.1 if pool.fleet.workers and not pool.served else 0.5)
        self._arrange([each for each in self._pools if each is not pool])
        logger.info("No longer serving %s, which has no workers", pool.title)
        await pool.close()

    async def _load(self, pool: Pool, flags: list[str]) -> None:
        first = self.first
        is_as_given = (pool.model, pool.rollout) == (first.model, first.rollout)  # so only its files have changed
        given = None if is_as_given else WorkerFlags(flags, is_routers_model=pool in first.siblings)
        try:
            async with self._loading:
                api = await in_daemon_thread(lambda: self._load_api(pool.model, given))
        except StartError as error:
            pool.problem = f"model cannot be served: {error}"
            logger.error("The model %s cannot be served: %s", pool.model, error)
            return
        has_failed = bool(pool.problem)
        pool.start(api)
        self._arrange(self._pools)
        pool.join_siblings()
        if not (pool.siblings or has_failed):  # otherwise it must first answer a test request
            pool.is_proven = True
        logger.info("Serving %s", pool.title)
        self._warn_of_hidden_adapters()

    def _warn_of_hidden_adapters(self) -> None:
        offered = self.offered
        for pool in offered:
            for name in pool.served.adapters.loaded if pool.served else ():
                if pool not in (others := owners(offered, name)):
                    logger.warning("%r means %s or its adapter, not the adapter of %s", name, others[0].name, pool.name)
