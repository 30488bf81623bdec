"""Each team's tokens or requests a minute, as a bucket that all routers draw from."""

import contextlib
import time
from typing import NamedTuple

from baton.state.store import RedisAway, Store, digest

# A bucket fills in a minute, and may be in debt. Its key goes once it would be full.
_DRAW = """
local time = redis.call('TIME')
local now, limit, tokens = time[1] + time[2] / 1e6, tonumber(ARGV[1]), tonumber(ARGV[2])
local old = redis.call('HMGET', KEYS[1], 'level', 'time')
local level = limit
if old[1] then level = math.min(limit, old[1] + math.max(0, now - old[2]) * limit / 60) end
if ARGV[3] == '0' and math.min(limit, tokens + ARGV[4]) > level then return {0, tostring(level)} end
level = math.min(limit, level - tokens)
redis.call('HSET', KEYS[1], 'level', tostring(level), 'time', string.format('%.6f', now), 'version', 1)
redis.call('EXPIRE', KEYS[1], math.ceil((limit - level) * 60 / limit) + 1)
return {1, tostring(level)}
"""


class Draw(NamedTuple):
    is_granted: bool
    level: float  # afterwards


class TokenBuckets:
    """While Redis is away, each router goes on alone from the level that it last saw."""

    def __init__(self, store: Store, kind: str = "token-bucket") -> None:
        self._store = store
        self._kind = kind
        self._seen: dict[str, tuple[float, float]] = {}  # the level and its time

    async def draw(self, name: str, limit: int, tokens: int, *, may_overdraw: bool, reserve: int = 0) -> Draw:
        """Negative tokens go back into the bucket. `reserve` must be left in it, unless it is full."""
        draw = None
        if self._store.is_up:
            with contextlib.suppress(RedisAway):
                key = self._store.key(self._kind, digest(name))
                is_granted, level = await self._store.run(_DRAW, [key], [limit, tokens, int(may_overdraw), reserve])
                draw = Draw(bool(is_granted), float(level))
        now = time.monotonic()
        if draw is None:
            level, then = self._seen.get(name, (limit, now))
            level = min(limit, level + (now - then) * limit / 60)
            has_enough = min(limit, tokens + reserve) <= level
            draw = Draw(True, min(limit, level - tokens)) if may_overdraw or has_enough else Draw(False, level)
        self._seen[name] = draw.level, now
        return draw


class Bucket:
    """One team's bucket, as one request last saw it."""

    def __init__(self, buckets: TokenBuckets, name: str, limit: int, *, leaves_half: bool = False) -> None:
        self.name = name
        self.limit = limit
        self.level: float | None = None
        self._buckets = buckets
        self._reserve = limit // 2 if leaves_half else 0

    async def draw(self, tokens: int, *, may_overdraw: bool) -> bool:
        is_granted, self.level = await self._buckets.draw(
            self.name, self.limit, tokens, may_overdraw=may_overdraw, reserve=self._reserve
        )
        return is_granted

    def seconds_until(self, level: int) -> float:
        return max(0.0, min(self.limit, level + self._reserve) - (self.level or 0)) * 60 / self.limit
