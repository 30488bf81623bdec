"""Each team's requests in progress, as leases that all routers count."""

import asyncio
import contextlib
from collections import defaultdict

from baton.state.store import NOW_MS, RedisAway, Store, digest

LEASE_SECONDS = 10.0

# A slot is "REQUEST CALL". The calls that resume one request count once.
_TAKE = f"""{NOW_MS}
local limit, lease = tonumber(ARGV[1]), tonumber(ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZADD', KEYS[1], now + lease, ARGV[3])
redis.call('PEXPIRE', KEYS[1], lease)
if #redis.call('ZREVRANGE', KEYS[1], ARGV[1], ARGV[1]) == 0 then return 1 end
local seen, count = {{}}, 0
for _, slot in ipairs(redis.call('ZREVRANGE', KEYS[1], 0, -1)) do
  local request = string.match(slot, '^%S+')
  if not seen[request] then seen[request], count = true, count + 1 end
end
if count <= limit then return 1 end
redis.call('ZREM', KEYS[1], ARGV[3])
return 0
"""
# It also adds the slots that Redis has missed or lost.
_RENEW = f"""{NOW_MS}
local lease = tonumber(ARGV[1])
for index = 2, #ARGV do redis.call('ZADD', KEYS[1], now + lease, ARGV[index]) end
redis.call('PEXPIRE', KEYS[1], lease)
"""
_FREE = "redis.call('ZREM', KEYS[1], ARGV[1])"


class RequestSlots:
    """A dead router's slots end with their leases. While Redis is away, each router counts only its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._own: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)  # the calls, by team and request
        self._renewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by team

    async def take(self, name: str, limit: int, request: str, call: str) -> bool:
        """Call `free` afterwards, whatever came of it. The ids have no spaces."""
        own = self._own[name]
        if request not in own and len(own) >= limit:
            return False
        own.setdefault(request, set()).add(call)
        return await self._run(_TAKE, name, limit, int(LEASE_SECONDS * 1000), f"{request} {call}") != 0

    async def free(self, name: str, request: str, call: str) -> None:
        own = self._own[name]
        if call in (calls := own.get(request, set())):
            calls.remove(call)
            if not calls:
                del own[request]
            async with self._renewing[name]:
                pass  # a renewal that is on its way would add the slot again
            await self._run(_FREE, name, f"{request} {call}")

    async def renew(self) -> None:
        for name, own in list(self._own.items()):
            async with self._renewing[name]:
                if slots := [f"{request} {call}" for request, calls in own.items() for call in calls]:
                    await self._run(_RENEW, name, int(LEASE_SECONDS * 1000), *slots)

    async def _run(self, script: str, name: str, *arguments: str | int) -> object:
        if self._store.is_up:
            with contextlib.suppress(RedisAway):
                return await self._store.run(script, [self._store.key("request-slots-v1", digest(name))], arguments)
        return None
