"""All that a router holds for one model."""

from collections.abc import Collection

from baton.common.settings import RouterSettings
from baton.frontend.interface import ApiLayer
from baton.router.fleet.connection import Connection
from baton.router.fleet.membership import Fleet
from baton.router.pool.adapters import Adapters
from baton.router.pool.idle import IdleConversations
from baton.router.pool.queue import Queue
from baton.router.pool.suspects import Suspects
from baton.state.quarantine import Quarantine
from baton.state.store import Store
from baton.v1.types_pb2 import Adapter, Fingerprint


class Pool:
    """The API layer takes seconds to load, so a pool begins without it, and without adapters."""

    def __init__(self, router_id: str, settings: RouterSettings, store: Store) -> None:
        self.api: ApiLayer | None = None
        self.adapters: Adapters | None = None
        self._store = store
        self._quarantine = Quarantine(store, settings.retention_seconds)
        self.suspects = Suspects(settings.max_crashes, self._quarantine)
        self.fleet = Fleet(router_id, settings, self)
        self.queue = Queue(self.fleet, settings, self.suspects)
        self.idle = IdleConversations(router_id, self.fleet, self.queue)

    @property
    def fingerprint(self) -> Fingerprint:
        return self.api.fingerprint if self.api else Fingerprint()

    @property
    def loaded_adapters(self) -> Collection[Adapter]:
        return self.adapters.loaded.values() if self.adapters else ()

    def start(self, api: ApiLayer) -> None:
        self.api, self.adapters = api, Adapters(api, self.fleet, self._store)

    def on_report(self) -> None:
        self.queue.advance()

    def on_leaving(self, worker: Connection) -> None:
        self.idle.move_from(worker)

    async def close(self) -> None:
        await self.idle.close()
        await self.fleet.close()

    async def sync(self) -> None:
        """Takes up what other routers have put in Redis."""
        if self.adapters:
            await self.adapters.sync()
        await self._quarantine.sync()
