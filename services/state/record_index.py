"""Finds records by their other ids, and lists the latest ones. Written behind, like the records."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from baton.state.quota import RECORD_LEDGER, Quota
from baton.state.store import Store, digest

LISTED = 1000
_MAX_BUFFERED = 10_000
_BATCH = 200
_ANY_CALLER = "*"

# Sending a batch twice changes nothing.
_NAME = (
    RECORD_LEDGER
    + """
for i = 1, #KEYS, 2 do
  local caller, id = ARGV[i + 2], ARGV[i + 3]
  redis.call('HSET', KEYS[i], caller, id, '*', id)
  redis.call('EXPIRE', KEYS[i], ARGV[1])
  charge(KEYS[i + 1], KEYS[i], #caller + 2 * #id, ARGV[1], ARGV[2])
end
"""
)
_NOTE_ENDS = """
for i = 3, #ARGV, 3 do redis.call('ZADD', KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2]) end
for _, list in ipairs(KEYS) do
  redis.call('ZREMRANGEBYRANK', list, 0, -ARGV[2] - 1)
  redis.call('EXPIRE', list, ARGV[1])
end
"""
_FIND = "return redis.call('HMGET', KEYS[1], unpack(ARGV))"


class RecordIndex:
    def __init__(self, store: Store, quota: Quota) -> None:
        self._store = store
        self._quota = quota
        self._lists = [store.key("requests", "recent"), store.key("requests", "failed")]
        self._names: deque[tuple[str, str, str]] = deque(maxlen=_MAX_BUFFERED)
        self._ends: deque[tuple[int, str, str]] = deque(maxlen=_MAX_BUFFERED)

    def name(self, other_id: str, caller: str, request_id: str) -> None:
        self._names.append((self._key(other_id), caller, request_id))

    def note_end(self, request_id: str, ended: float, *, failed: bool) -> None:
        self._ends.extend((number, str(ended), request_id) for number in (1, 2)[: 1 + failed])

    async def find(self, other_id: str, callers: Sequence[str] | None) -> str | None:
        """The latest request of the first of these callers that has one, or of any caller."""
        key = self._key(other_id)
        for name, owner, request_id in reversed(self._names):
            if name == key and (callers is None or owner in callers):
                return request_id
        found = await self._store.run(_FIND, [key], callers or [_ANY_CALLER])
        return next((each.decode() for each in found if each), None)

    async def latest(self, *, failed: bool) -> list[str]:
        found = await self._store.run("return redis.call('ZREVRANGE', KEYS[1], 0, -1)", [self._lists[failed]])
        return [each.decode() for each in found]

    async def flush(self) -> None:
        quota = self._quota
        while names := list(itertools.islice(self._names, _BATCH)):
            keys = [each for key, caller, _ in names for each in (key, quota.record_ledger(caller))]
            ids = itertools.chain.from_iterable(name[1:] for name in names)
            await self._store.run(_NAME, keys, [quota.retention_seconds, quota.record_bytes, *ids])
            _drop_first(self._names, len(names))
        while ends := list(itertools.islice(self._ends, _BATCH)):
            args: list[Any] = [quota.retention_seconds, LISTED, *itertools.chain(*ends)]
            await self._store.run(_NOTE_ENDS, self._lists, args)
            _drop_first(self._ends, len(ends))

    def _key(self, other_id: str) -> str:
        return self._store.key("request-id", digest(other_id))


def _drop_first(buffer: deque[Any], count: int) -> None:
    for _ in range(min(count, len(buffer))):
        buffer.popleft()
