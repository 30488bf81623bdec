"""Stored replies of the Responses API, which only their caller can read."""

import hashlib

from baton.state.store import Store


class Responses:
    def __init__(self, store: Store, retention_seconds: int) -> None:
        self._store = store
        self._retention_seconds = retention_seconds

    async def load(self, caller: str, response_id: str) -> bytes | None:
        found: bytes | None = await self._store.run("return redis.call('GET', KEYS[1])", self._key(caller, response_id))
        return found

    async def save(self, caller: str, response_id: str, response: bytes) -> None:
        if self._store.is_up:  # a reply does not wait for a Redis that is known to be away
            script = "redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])"
            await self._store.run(script, self._key(caller, response_id), [response, self._retention_seconds])

    def _key(self, caller: str, response_id: str) -> list[str]:
        return [self._store.key("response", caller, hashlib.sha256(response_id.encode()).hexdigest())]
