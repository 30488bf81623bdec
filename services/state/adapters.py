"""The fleet's LoRA adapters. The latest change to a name wins, so routers can refill a Redis that lost them."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from baton.state.store import Store, digest

# KEYS[1] is the model's own key. KEYS[2] is version 1's, which names no model, and KEYS[3] says which model took it.
_MERGE = """
local model, is_first = ARGV[1], ARGV[2] == '1'
local heir = redis.call('GET', KEYS[3])
if is_first and not heir and redis.call('EXISTS', KEYS[2]) == 1 then
  heir = model
  redis.call('SET', KEYS[3], heir)
end
local key, changes = KEYS[heir == model and 2 or 1], 0
for i = 3, #ARGV, 3 do
  local old = redis.call('HGET', key, ARGV[i])
  if not old or cjson.decode(old).changed < tonumber(ARGV[i + 1]) then
    redis.call('HSET', key, ARGV[i], ARGV[i + 2])
    changes = changes + 1
  end
end
return {changes, redis.call('HVALS', key)}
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
    def __init__(self, store: Store, model: str, *, is_first: bool) -> None:
        """Version 1's key names no model. The first router that finds it gives it to its own --model."""
        self._store = store
        self._model = digest(model)
        self._is_first = is_first

    async def merge(self, known: Iterable[AdapterChange]) -> list[AdapterChange]:
        return await self._merge("adapters", known, AdapterChange)

    async def merge_scales(self, known: Iterable[ScalesChange]) -> list[ScalesChange]:
        return await self._merge("adapter-scales", known, ScalesChange)

    async def _merge(self, key: str, known: Iterable[Change], kind: type[Change]) -> list[Change]:
        if not self._store.is_configured:
            return list(known)
        args: list[bytes | str | int] = [self._model, int(self._is_first)]
        for change in known:
            args += [change.name, change.changed, msgspec.json.encode(change)]
        keys = [self._store.key(key, self._model), self._store.key(key), self._store.key(key, "heir")]
        changes, stored = await self._store.run(_MERGE, keys, args)
        if changes:
            await self._store.wait_until_on_file()
        return [msgspec.json.decode(each, type=kind) for each in stored]
