"""The requests that are refused for killing workers, shared among routers."""

import math
import time
from typing import NamedTuple

from baton.state.store import Store

_FIRST_SECONDS = 60
_MAX_REFUSALS = 1000
_SAME_END_SECONDS = 2.0  # an end that comes back from Redis is off by up to the time of the call
# Ends cross the wire as the time left, so that only Redis's clock is shared. The later end wins.
_MERGE = """
local time = redis.call('TIME')
local now, memory, most = time[1] * 1000 + math.floor(time[2] / 1000), tonumber(ARGV[1]), tonumber(ARGV[2])
for i = 3, #ARGV, 3 do
    local old, ends = redis.call('HGET', KEYS[1], ARGV[i]), now + ARGV[i + 1]
    if not old or cjson.decode(old).ends_ms < ends then
        local refusal = {version = 1, digest = ARGV[i], ends_ms = ends, seconds = tonumber(ARGV[i + 2])}
        redis.call('HSET', KEYS[1], ARGV[i], cjson.encode(refusal))
        redis.call('PEXPIRE', KEYS[1], 2 * memory)
    end
end
local all, kept = {}, {}
for _, value in ipairs(redis.call('HVALS', KEYS[1])) do
    local refusal = cjson.decode(value)
    table.insert(all, {refusal.digest, refusal.ends_ms - now, refusal.seconds})
end
table.sort(all, function(a, b) return a[2] > b[2] end)
for place, each in ipairs(all) do
    if place <= most and each[2] > -memory then table.insert(kept, each) else redis.call('HDEL', KEYS[1], each[1]) end
end
return kept
"""


class _Refusal(NamedTuple):
    ends: float  # by the monotonic clock
    seconds: int


class Quarantine:
    """A refusal lasts a minute, and twice as long at each repeat. It holds without Redis too."""

    def __init__(self, store: Store, longest_seconds: int) -> None:
        """A refusal is also remembered for `longest_seconds` after its end."""
        self._store = store
        self._longest_seconds = max(longest_seconds, _FIRST_SECONDS)
        self._refusals: dict[str, _Refusal] = {}
        self._shared_ends: dict[str, float] = {}  # as Redis last had them

    def seconds_left(self, key: str) -> float:
        refusal = self._refusals.get(key)
        return max(0.0, round(refusal.ends - time.monotonic(), 3)) if refusal else 0.0

    def add(self, key: str) -> int:
        """Returns how many seconds the refusal lasts."""
        self._forget_old()
        last = self._refusals.get(key)
        seconds = min(2 * last.seconds, self._longest_seconds) if last else _FIRST_SECONDS
        self._refusals[key] = _Refusal(time.monotonic() + seconds, seconds)
        return seconds

    async def sync(self) -> None:
        """Sends Redis what it lacks or has lost, and takes up the other routers' refusals."""
        self._forget_old()
        now = time.monotonic()
        args: list[str | int] = [self._longest_seconds * 1000, _MAX_REFUSALS]
        for key, refusal in self._refusals.items():
            if refusal.ends > self._shared_ends.get(key, -math.inf) + _SAME_END_SECONDS:
                args += key, round((refusal.ends - now) * 1000), refusal.seconds
        found = await self._store.run(_MERGE, [self._store.key("refusals")], args)
        shared = {key.decode(): _Refusal(now + left / 1000, seconds) for key, left, seconds in found}
        self._shared_ends = {key: refusal.ends for key, refusal in shared.items()}
        for key, refusal in shared.items():
            self._refusals[key] = max(refusal, self._refusals.get(key, refusal))

    def _forget_old(self) -> None:
        oldest = time.monotonic() - self._longest_seconds
        latest = sorted(self._refusals.items(), key=lambda each: each[1].ends, reverse=True)[:_MAX_REFUSALS]
        self._refusals = {key: refusal for key, refusal in latest if refusal.ends > oldest}
