"""The models of a router: its own `--model`, and each other one for as long as it has workers."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from baton.common.errors import StartError
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks, in_daemon_thread
from baton.frontend.interface import ApiLayer
from baton.router.fleet.membership import Fleet
from baton.router.pool.pool import Pool
from baton.state.quarantine import Quarantine
from baton.state.store import Store

logger = logging.getLogger(__name__)

# Takes a model, and its workers' flags unless it is the router's own.
LoadApi = Callable[[str, Sequence[str] | None], ApiLayer]

_MOST_MODELS = 256  # the workers of any more are refused, as the first model's
_RETRY_SECONDS = 30.0


class Pools:
    def __init__(self, router_id: str, settings: RouterSettings, store: Store, load_api: LoadApi) -> None:
        self._router_id = router_id
        self._settings = settings
        self._store = store
        self._load_api = load_api
        self._quarantine = Quarantine(store, settings.retention_seconds)
        self._tasks = Tasks()
        self._loading = asyncio.Lock()  # vLLM's registries are not made for two threads
        self.first = self._new_pool(settings.model)
        self._pools = {settings.model: self.first}
        self._first_had_workers = False

    def __iter__(self) -> Iterator[Pool]:
        return iter(list(self._pools.values()))

    @property
    def offered(self) -> list[Pool]:
        """Without a first model that nobody has asked for, and that no worker serves."""
        pools = list(self._pools.values())
        return pools[1:] if self._settings.is_model_implied and not self._first_had_workers and pools[1:] else pools

    def fleet_of(self, model: str) -> Fleet:
        self._first_had_workers |= model == self.first.model
        if model and model not in self._pools and len(self._pools) < _MOST_MODELS:
            pool = self._pools[model] = self._new_pool(model)
            self._tasks.supervise(lambda: self._keep(pool))
        return self._pools.get(model, self.first).fleet

    async def load_first(self) -> ApiLayer:
        return await in_daemon_thread(lambda: self._load_api(self.first.model, None))

    async def sync(self) -> None:
        """Takes up what other routers have put in Redis."""
        for pool in self:
            if pool.served:
                await pool.served.adapters.sync()
        await self._quarantine.sync()

    async def close(self) -> None:
        await self._tasks.close()
        for pool in self:
            await pool.close()

    def _new_pool(self, model: str) -> Pool:
        return Pool(model, self._router_id, self._settings, self._store, self._quarantine)

    async def _keep(self, pool: Pool) -> None:
        """Gives a further model an API layer with its workers' flags, anew once they all have others."""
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
        except StartError as error:
            pool.problem = f"model cannot be served: {error}"
            logger.error("The model %s cannot be served: %s", pool.model, error)
