"""The models of a router: its own `--model`, and each other one for as long as it has workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

from baton.common.errors import RequestError, StartError
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks, in_daemon_thread
from baton.frontend.interface import ApiLayer
from baton.router.fleet.membership import Fleet
from baton.router.pool.names import are_one_model, model_names, owners
from baton.router.pool.pool import Pool, Served
from baton.state.quarantine import Quarantine
from baton.state.store import Store

logger = logging.getLogger(__name__)

# Takes a model's name, and its workers' flags. The flags are None for the router's own model.
LoadApi = Callable[[str, Sequence[str] | None], ApiLayer]

_MOST_MODELS = 256  # workers of further models join the first model's fleet, which refuses them
_RETRY_SECONDS = 30.0


class Pools:
    def __init__(self, settings: RouterSettings, store: Store, load_api: LoadApi) -> None:
        self._settings = settings
        self._store = store
        self._load_api = load_api
        self._quarantine = Quarantine(store, settings.retention_seconds)
        self._tasks = Tasks()
        self._loading = asyncio.Lock()  # vLLM's registries are not made for two threads
        self.first = self._new_pool(settings.model)
        self._pools = {settings.model: self.first}
        self._first_reported = -math.inf

    def __iter__(self) -> Iterator[Pool]:
        return iter(list(self._pools.values()))

    @property
    def offered(self) -> list[Pool]:
        """The first model, then the others by name, so that the order in which workers joined does not count."""
        pools = list(self._pools.values())
        return pools[1:] if pools[1:] and self._is_first_unwanted else pools

    @property
    def _is_first_unwanted(self) -> bool:
        """Whether the first model is only the default of --model, and has had no workers for a while."""
        return (
            self._settings.is_model_implied
            and time.monotonic() - self._first_reported > self._settings.no_worker_seconds
            and not any(worker.report.model == self.first.model for worker in self.first.fleet.workers.values())
        )

    def fleet_of(self, model: str) -> Fleet:
        if model == self.first.model:
            self._first_reported = time.monotonic()
        if model and model not in self._pools and len(self._pools) < _MOST_MODELS:
            pool = self._pools[model] = self._new_pool(model)
            self._pools = {self.first.model: self.first} | dict(sorted(self._pools.items()))
            self._tasks.supervise(lambda: self._keep(pool))
        return self._pools.get(model, self.first).fleet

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

    def _new_pool(self, model: str) -> Pool:
        return Pool(model, self._settings, self._store, self._quarantine)

    async def _keep(self, pool: Pool) -> None:
        """Loads a further model's API layer with its workers' flags, and again when all of them have new flags."""
        flags: list[str] | None = None
        had_workers = tried = time.monotonic()
        while (
            pool.fleet.workers or pool.queue.queued or time.monotonic() - had_workers < self._settings.no_worker_seconds
        ):
            theirs = [list(info.flags) for info in pool.engines]
            are_all_known = len(theirs) == len(pool.fleet.workers)
            is_outdated = flags not in theirs and (are_all_known or not pool.served)
            if theirs and (is_outdated or (pool.problem and time.monotonic() - tried > _RETRY_SECONDS)):
                await self._load(pool, flags := theirs[0])
                tried = time.monotonic()
            if pool.fleet.workers:
                had_workers = time.monotonic()
            await asyncio.sleep(0.5)
        del self._pools[pool.model]
        logger.info("No longer serving %s, which has no workers", pool.name)
        await pool.close()

    async def _load(self, pool: Pool, flags: list[str]) -> None:
        try:
            async with self._loading:
                pool.start(await in_daemon_thread(lambda: self._load_api(pool.model, flags)))
            logger.info("Serving %s", pool.name)
            self._warn_of_hidden_adapters()
        except StartError as error:
            pool.problem = f"model cannot be served: {error}"
            logger.error("The model %s cannot be served: %s", pool.model, error)

    def _warn_of_hidden_adapters(self) -> None:
        offered = self.offered
        for pool in offered:
            for name in pool.served.adapters.loaded if pool.served else ():
                if pool not in (others := owners(offered, name)):
                    logger.warning("%r means %s or its adapter, not the adapter of %s", name, others[0].name, pool.name)
