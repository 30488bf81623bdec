"""The fleet's LoRA adapters. The latest change to a name wins, so routers can refill a Redis that lost them."""

from collections.abc import Iterable

import msgspec

from baton.state.store import Store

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


async def merge_adapters(store: Store, known: Iterable[AdapterChange]) -> list[AdapterChange]:
    args: list[bytes | str | int] = []
    for change in known:
        args += [change.name, change.changed, msgspec.json.encode(change)]
    stored = await store.run(_MERGE, [store.key("adapters")], args)
    return [msgspec.json.decode(each, type=AdapterChange) for each in stored]
