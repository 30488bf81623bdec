"""The replies of the Responses API that callers have asked to keep."""

import hashlib

from baton.state.former_keys import FormerKeys, Owner
from baton.state.quota import CONTENT_LEDGER, KEY_BYTES, Quota
from baton.state.store import Store

_LOAD = """
for _, key in ipairs(KEYS) do
  local found = redis.call('GET', key)
  if found then return found end
end
"""
_SAVE = f"""{CONTENT_LEDGER}
redis.call('SET', KEYS[2], ARGV[1], 'EX', ARGV[2])
charge(KEYS[1], KEYS[2], #ARGV[1], ARGV[2], ARGV[3])
"""
_DELETE = f"""{CONTENT_LEDGER}
local deleted = redis.call('DEL', unpack(KEYS, 2))
if redis.call('HGET', KEYS[1] .. ':sizes', KEYS[2]) then release(KEYS[1], KEYS[2]) end
return deleted
"""


class Responses:
    def __init__(self, store: Store, quota: Quota, former_keys: FormerKeys) -> None:
        self._store = store
        self._quota = quota
        self._former_keys = former_keys

    async def load(self, owner: Owner, response_id: str) -> bytes | None:
        found: bytes | None = await self._store.run(_LOAD, [_key(self._store, owner.name, response_id)])
        if found is None and (former := await self._former_keys.of(owner)):
            found = await self._store.run(_LOAD, [_key(self._store, name, response_id) for name in former])
        return found

    async def save(self, owner: Owner, response_id: str, response: bytes) -> None:
        ledger = self._quota.content(owner.name)
        if len(response) + KEY_BYTES > ledger.most_bytes:
            raise ledger.too_large("the response, with its input,")
        keys = [ledger.key, _key(self._store, owner.name, response_id)]
        await self._store.commit(_SAVE, keys, [response, self._quota.retention_seconds, ledger.most_bytes])

    async def delete(self, owner: Owner, response_id: str) -> bool:
        """Returns whether the response existed."""
        keys = [_key(self._store, name, response_id) for name in (owner.name, *await self._former_keys.of(owner))]
        return bool(await self._store.commit(_DELETE, [self._quota.content(owner.name).key, *keys]))


def _key(store: Store, caller: str, response_id: str) -> str:
    return store.key("response", caller, hashlib.sha256(response_id.encode()).hexdigest())
