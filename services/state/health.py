"""What `baton doctor` asks of Redis."""

from baton.state.store import Store

# It writes, so a full, read-only or too strictly guarded Redis refuses it.
_PROBE = """
redis.call('SET', KEYS[1], '1', 'EX', 1)
local memory = redis.pcall('INFO', 'memory')
if type(memory) ~= 'string' then return {0, 0} end
return {tonumber(memory:match('used_memory:(%d+)')), tonumber(memory:match('maxmemory:(%d+)'))}
"""


async def memory_share(store: Store) -> float | None:
    """How full Redis is, if it has a limit and may be asked. Raises RedisAway unless it takes a write."""
    used, limit = await store.run(_PROBE, [store.key("probe")])
    return used / limit if limit else None
