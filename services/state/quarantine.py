"""Digests of the requests that have crashed engines, so that no router tries them again."""

import time

from baton.state.store import Store

_MAX_DIGESTS = 1000
_MERGE = """
local now = redis.call('TIME')[1]
for i = 3, #ARGV do redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[i]) end
if #ARGV > 2 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf', 'LIMIT', 0, ARGV[2])
"""


class Quarantine:
    def __init__(self, store: Store, seconds: int) -> None:
        self._store = store
        self._seconds = seconds
        self._own: dict[str, float] = {}  # with their ends; they hold without Redis too
        self._unshared: set[str] = set()
        self._shared: set[str] = set()

    def __contains__(self, digest: str) -> bool:
        return digest in self._shared or self._own.get(digest, 0.0) > time.monotonic()

    def add(self, digest: str) -> None:
        self._own[digest] = time.monotonic() + self._seconds
        self._unshared.add(digest)
        if len(self._own) > _MAX_DIGESTS:
            del self._own[oldest := next(iter(self._own))]
            self._unshared.discard(oldest)

    async def sync(self) -> None:
        news = list(self._unshared)
        found = await self._store.run(_MERGE, [self._store.key("quarantine")], [self._seconds, _MAX_DIGESTS, *news])
        self._shared = {digest.decode() for digest in found}
        self._unshared.difference_update(news)
