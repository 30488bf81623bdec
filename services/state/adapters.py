"""The fleet's LoRA adapters. The latest change to a name wins, so routers can refill a Redis that lost them."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from baton.state.store import Store, digest

_MERGE = """
for i = 1, #ARGV, 3 do
  local old = redis.call('HGET', KEYS[1], ARGV[i])
  if not old or cjson.decode(old).changed < tonumber(ARGV[i + 1]) then
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2])
  end
end
return redis.call('HVALS', KEYS[1])
"""


class AdapterChange(msgspec.Struct, frozen=True):
    name: str
    path: str | None  # None once unloaded
    changed: int  # milliseconds since the epoch
    version: int = 1
    id: int | None = None  # what clients know it by. The first release stores none


class ScalesChange(msgspec.Struct, frozen=True):
    """The scales of requests that give none, by the adapters' names."""

    scales: dict[str, float]
    changed: int
    name: str = "default"
    version: int = 1


Change = TypeVar("Change", AdapterChange, ScalesChange)


class StoredAdapters:
    def __init__(self, store: Store, further_model: str | None) -> None:
        """A router's first model has the keys that the only model had in the first release."""
        self._store = store
        self._scope = [digest(further_model)] if further_model else []

    async def merge(self, known: Iterable[AdapterChange]) -> list[AdapterChange]:
        return await self._merge("adapters", known, AdapterChange)

    async def merge_scales(self, known: Iterable[ScalesChange]) -> list[ScalesChange]:
        return await self._merge("adapter-scales", known, ScalesChange)

    async def _merge(self, key: str, known: Iterable[Change], kind: type[Change]) -> list[Change]:
        if not self._store.is_configured:
            return list(known)
        args: list[bytes | str | int] = []
        for change in known:
            args += [change.name, change.changed, msgspec.json.encode(change)]
        stored = await self._store.run(_MERGE, [self._store.key(key, *self._scope)], args)
        return [msgspec.json.decode(each, type=kind) for each in stored]
