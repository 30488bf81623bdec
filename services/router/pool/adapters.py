"""The LoRA adapters that clients can name, kept alike on every router and worker."""

import asyncio
import hashlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

import grpc

from baton.common.errors import RequestError
from baton.common.tasks import wait_until
from baton.frontend.interface import ApiLayer
from baton.router.fleet.membership import ADAPTER_SECONDS, Fleet
from baton.state.adapters import AdapterChange, ScalesChange, StoredAdapters
from baton.v1.types_pb2 import Adapter
from baton.v1.worker_pb2 import LoadAdapterRequest, UnloadAdapterRequest

logger = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 256


class Adapters:
    def __init__(self, api: ApiLayer, fleet: Fleet, stored: StoredAdapters) -> None:
        self._api = api
        self._fleet = fleet
        self._stored = stored
        self._changes: dict[str, AdapterChange] = {}
        self._scales = ScalesChange({}, 0)
        self.loaded: dict[str, Adapter] = {}
        self.ids: dict[str, int] = {}  # an unloaded adapter keeps its id, so that no other gets its requests
        static = enumerate((api.static_adapters or {}).items())
        self._apply(AdapterChange(name, path, 0, id=number) for number, (name, path) in static)

    @property
    def default_scales(self) -> dict[str, float]:
        return {name: scale for name, scale in self._scales.scales.items() if name in self.loaded}

    def loaded_at(self, name: str) -> int:
        """Returns when the adapter was loaded, in milliseconds since the epoch, or 0 for one of --lora-modules."""
        return self._changes[name].changed

    async def sync(self) -> None:
        if self._api.static_adapters is not None:
            # Those from --lora-modules stay out of Redis, or they would outlive the flag.
            self._apply(await self._stored.merge([each for each in self._changes.values() if each.changed]))
            await self._merge_scales([self._scales] if self._scales.changed else [])

    def take_from(self, other: "Adapters") -> None:
        """Takes what has been loaded through the API into another version of the model."""
        if self._api.static_adapters is not None:
            self._apply(each for each in other._changes.values() if each.changed)
            self._scales = max(self._scales, other._scales, key=lambda each: each.changed)

    async def set_default_scales(self, scales: dict[str, float]) -> None:
        await self._merge_scales([ScalesChange(scales, _after(self._scales.changed))])

    def require_lora(self) -> None:
        if self._api.static_adapters is None:
            raise RequestError(400, "LoRA is off: start Baton with --enable-lora")

    async def load(
        self,
        name: str,
        path: str,
        *,
        replace: bool,
        check_name: Callable[[], Awaitable[None]],
    ) -> None:
        """`check_name` refuses a name that belongs to a model, or to another model's adapter."""
        self.require_lora()
        if not (0 < len(name) <= _MAX_NAME_LENGTH and path):
            raise RequestError(400, f"give a lora_path, and a lora_name of 1 to {_MAX_NAME_LENGTH} characters")
        await check_name()
        if name in self.loaded and not replace:
            raise RequestError(400, f"the name {name!r} is taken; load_inplace replaces an adapter", param="lora_name")
        self._fleet.wake()
        if not await wait_until(lambda: bool(self._fleet.usable), ADAPTER_SECONDS if self._fleet.resting else 0):
            raise RequestError(503, "no worker is available to load the adapter")
        change = self._next_change(name, path)
        request = LoadAdapterRequest(adapter=_for_engine(change))
        workers = list(self._fleet.usable.values())
        calls = (
            worker.control.LoadAdapter(request, timeout=ADAPTER_SECONDS, metadata=worker.metadata) for worker in workers
        )
        # A worker that was merely away loads the adapter when it comes back.
        results = await asyncio.gather(*calls, return_exceptions=True)
        problems = [
            f"worker {worker.id} cannot load the adapter: {result.details()}"
            for worker, result in zip(workers, results, strict=True)
            if isinstance(result, grpc.aio.AioRpcError) and result.code() == grpc.StatusCode.INVALID_ARGUMENT
        ]
        if problems and all(isinstance(result, BaseException) for result in results):
            raise RequestError(400, problems[0])
        for problem in problems:  # its requests go to the others
            logger.warning("%s", problem)
        try:
            await check_name()  # again, as loading takes time
        except RequestError:
            await self._unload_from_workers(request.adapter)
            raise
        await self._commit(change)

    async def unload(self, name: str) -> None:
        if name not in self.loaded:
            raise RequestError(404, f"no adapter is named {name!r}", param="lora_name")
        await self._commit(self._next_change(name, None))
        if name in self._scales.scales:  # or it would come back with the next adapter of that name
            await self.set_default_scales(self.default_scales)

    async def _merge_scales(self, known: list[ScalesChange]) -> None:
        found = await self._stored.merge_scales(known)
        self._scales = max([self._scales, *found], key=lambda each: each.changed)

    def _next_change(self, name: str, path: str | None) -> AdapterChange:
        last = self._changes[name].changed if name in self._changes else 0
        return AdapterChange(name, path, _after(last), id=self.ids.get(name, max(self.ids.values(), default=-1) + 1))

    async def _commit(self, change: AdapterChange) -> None:
        replaced = self.loaded.get(change.name)
        self._apply(await self._stored.merge([change]))
        if replaced:
            await self._unload_from_workers(replaced)

    async def _unload_from_workers(self, adapter: Adapter) -> None:
        """Each engine drops the adapter once its last request that uses it has ended."""
        request, workers = UnloadAdapterRequest(adapter=adapter), self._fleet.usable.values()
        calls = (worker.control.UnloadAdapter(request, timeout=10, metadata=worker.metadata) for worker in workers)
        await asyncio.gather(*calls, return_exceptions=True)

    def _apply(self, changes: Iterable[AdapterChange]) -> None:
        known = self._changes
        newer = {
            each.name: each for each in changes if each.name not in known or each.changed > known[each.name].changed
        }
        if newer:
            known |= newer
            # A stored adapter outlives a restart, which may give its name to the model.
            kept = (each for each in known.values() if not (each.changed and each.name in self._api.model_names))
            self.loaded = {change.name: _for_engine(change) for change in kept if change.path}
            self.ids = _ids(known.values())
            self._api.set_adapters(self.loaded)


def _after(milliseconds: int) -> int:
    return max(int(time.time() * 1000), milliseconds + 1)


def _ids(changes: Iterable[AdapterChange]) -> dict[str, int]:
    """Assigns the same ids on every router, even if two of them gave out one id, or a stored adapter has none."""
    names: dict[int, str] = {}
    for change in sorted(changes, key=lambda each: (each.id is None, each.changed, each.name)):
        names[next(number for number in itertools.count(change.id or 0) if number not in names)] = change.name
    return {name: number for number, name in sorted(names.items())}


def _for_engine(change: AdapterChange) -> Adapter:
    """Gives each load of an adapter its own name, so that the KV of replaced weights is never reused."""
    name = f"{change.name}@{change.changed}"
    return Adapter(engine_name=name, engine_id=engine_id(f"{name}\0{change.path}"), path=change.path or "")


def engine_id(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]) % (2**31 - 1) + 1
