"""Whether Redis takes writes, and how much room it has."""

from typing import NamedTuple

from baton.state.store import Store

# It writes, so a full, read-only or too strictly guarded Redis refuses it.
_PROBE = """
redis.set_repl(redis.REPL_NONE)
redis.call('SET', KEYS[1], '1')
redis.call('DEL', KEYS[1])
local memory = redis.pcall('INFO', 'memory')
if type(memory) ~= 'string' then return {0, 0} end
return {tonumber(memory:match('used_memory:(%d+)')), tonumber(memory:match('maxmemory:(%d+)'))}
"""


class Memory(NamedTuple):
    used: int
    limit: int = 0  # 0 if Redis has no limit, or refuses INFO


async def probe(store: Store) -> Memory:
    """Raises RedisAway unless Redis takes a write."""
    memory = Memory(*await store.run(_PROBE, [store.key("probe")]))
    store.note_room()
    return memory


async def memory_share(store: Store) -> float | None:
    used, limit = await probe(store)
    return used / limit if limit else None
