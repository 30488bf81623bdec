"""Finds records by their other ids, and lists the latest ones. Written behind, like the records."""

import itertools
from collections import deque

from baton.state.store import Store, digest

LISTED = 1000
_MAX_BUFFERED = 10_000
_BATCH = 500
_ANY_CALLER = "*"

# The keys are the two lists, then one for each id. Sending a batch twice changes nothing.
_WRITE = """
for i = 3, #KEYS do
  local caller, id = ARGV[2 * i - 3], ARGV[2 * i - 2]
  redis.call('HSET', KEYS[i], caller, id, '*', id)
  redis.call('EXPIRE', KEYS[i], ARGV[1])
end
for i = 2 * #KEYS - 1, #ARGV, 3 do redis.call('ZADD', KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2]) end
for list = 1, 2 do
  redis.call('ZREMRANGEBYRANK', KEYS[list], 0, -ARGV[2] - 1)
  redis.call('EXPIRE', KEYS[list], ARGV[1])
end
"""


class RecordIndex:
    def __init__(self, store: Store, retention_seconds: int) -> None:
        self._store = store
        self._retention_seconds = retention_seconds
        self._lists = [store.key("requests", "recent"), store.key("requests", "failed")]
        self._names: deque[tuple[str, str, str]] = deque(maxlen=_MAX_BUFFERED)
        self._ends: deque[tuple[int, str, str]] = deque(maxlen=_MAX_BUFFERED)

    def name(self, other_id: str, caller: str, request_id: str) -> None:
        self._names.append((self._key(other_id), caller, request_id))

    def note_end(self, request_id: str, ended: float, *, failed: bool) -> None:
        self._ends.extend((number, str(ended), request_id) for number in (1, 2)[: 1 + failed])

    async def find(self, other_id: str, caller: str | None) -> str | None:
        """The latest request of that caller, or of any."""
        key = self._key(other_id)
        for name, owner, request_id in reversed(self._names):
            if name == key and caller in (None, owner):
                return request_id
        found = await self._store.run("return redis.call('HGET', KEYS[1], ARGV[1])", [key], [caller or _ANY_CALLER])
        return found.decode() if found else None

    async def latest(self, *, failed: bool) -> list[str]:
        found = await self._store.run("return redis.call('ZREVRANGE', KEYS[1], 0, -1)", [self._lists[failed]])
        return [each.decode() for each in found]

    async def flush(self) -> None:
        while self._names or self._ends:
            names, ends = list(itertools.islice(self._names, _BATCH)), list(itertools.islice(self._ends, _BATCH))
            args: list[str | int] = [self._retention_seconds, LISTED]
            args += itertools.chain(*(name[1:] for name in names), *ends)
            await self._store.run(_WRITE, [*self._lists, *(name[0] for name in names)], args)
            for buffer, written in ((self._names, names), (self._ends, ends)):
                for _ in range(min(len(written), len(buffer))):
                    buffer.popleft()

    def _key(self, other_id: str) -> str:
        return self._store.key("request-id", digest(other_id))
