"""The stored outputs of resumable requests. One router owns a log at a time; the newest to open it."""

import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from baton.common.errors import RequestError
from baton.state.store import RedisAway, Store
from baton.v1.types_pb2 import Output

_VERSION = 2  # version 1 has logprobs in vLLM's own schema
_PAGE = 1000

# Redis may evict either key without the other.
_OPEN = """
local head = redis.call('HGET', KEYS[1], 'head')
local is_cut = redis.call('LLEN', KEYS[2]) < (tonumber(redis.call('HGET', KEYS[1], 'length')) or 0)
if not head or is_cut then
  if ARGV[5] == '1' then return 'missing' end
  head = ARGV[1]
  redis.call('DEL', KEYS[1], KEYS[2])
  redis.call('HSET', KEYS[1], 'head', head, 'body', ARGV[2])
elseif redis.call('HGET', KEYS[1], 'body') ~= ARGV[2] then
  return 'other body'
end
redis.call('HSET', KEYS[1], 'owner', ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
redis.call('EXPIRE', KEYS[2], ARGV[4])
return {head, redis.call('HINCRBY', KEYS[1], 'epoch', 1), redis.call('LLEN', KEYS[2])}
"""
_READ = "return redis.call('LRANGE', KEYS[2], ARGV[1], ARGV[2])"
# ARGV[3] is where the entries belong, so sending them twice adds them once.
_APPEND = """
local owner = redis.call('HGET', KEYS[1], 'owner')
if not owner then return 'missing' end
if owner ~= ARGV[1] then return 'taken' end
local present = redis.call('LLEN', KEYS[2]) - ARGV[3]
if present < 0 then return 'missing' end
for i = 4 + present, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
redis.call('HSET', KEYS[1], 'length', ARGV[3] + #ARGV - 3)
redis.call('EXPIRE', KEYS[1], ARGV[2])
redis.call('EXPIRE', KEYS[2], ARGV[2])
"""
_RAISE_VERSION = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] then redis.call('HSET', KEYS[1], 'head', ARGV[2]) end
"""
_DISCARD = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] and (ARGV[2] == '1' or redis.call('EXISTS', KEYS[2]) == 0) then
  redis.call('DEL', KEYS[1], KEYS[2])
end
"""


class Head(msgspec.Struct, frozen=True):
    """What makes a replayed reply equal to the first one."""

    request_id: str
    created: int
    id_seed: int
    version: int = _VERSION


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    prompt: int  # its position in the request
    output: bytes  # a baton.v1.Output

    def read(self) -> Output:
        output = Output.FromString(self.output)
        for old, new in ((output.logprobs, output.output_logprobs), (output.prompt_logprobs, output.input_logprobs)):
            if old:
                columns = msgspec.msgpack.decode(old)[:3]
                for array, (dtype, shape, data) in zip((new.token_ids, new.logprobs, new.ranks), columns, strict=True):
                    array.dtype, array.data = np.dtype(dtype).name, bytes(data.data)
                    array.shape.extend(shape)
        output.logprobs = output.prompt_logprobs = b""
        return output


@dataclass(frozen=True, slots=True)
class OwnedLog:
    """The right to append to one log. The next `open` fences it off."""

    head: Head
    epoch: int
    entries: Sequence[Entry]
    keys: Sequence[str]
    owner: str


class LogLost(RequestError):
    pass


class TokenLogs:
    def __init__(self, store: Store, retention_seconds: int) -> None:
        self._store = store
        self._retention_seconds = retention_seconds

    async def open(self, credential: str, key: bytes, body_digest: str, request_id: str, *, resuming: bool) -> OwnedLog:
        if self._store.is_configured and not self._store.is_up:
            raise RedisAway("away")
        name = hashlib.sha256(credential.encode() + b"\0" + key).hexdigest()
        keys, owner = [self._store.key("log", name), self._store.key("log", name, "entries")], secrets.token_hex(8)
        head = msgspec.json.encode(Head(request_id, int(time.time()), secrets.randbits(63)))
        found = await self._store.run(_OPEN, keys, [head, body_digest, owner, self._retention_seconds, int(resuming)])
        if found == b"missing":
            raise RequestError(410, "there is nothing to resume: this Idempotency-Key is unknown or has expired")
        if found == b"other body":
            raise RequestError(422, "this Idempotency-Key was used for a different request")
        stored = msgspec.json.decode(found[0], type=Head)
        if stored.version > _VERSION:
            raise RequestError(503, "a newer release of Baton stored this request; send it to a newer router")
        if stored.version < _VERSION:  # an older router could not read what is added from here on
            stored = msgspec.structs.replace(stored, version=_VERSION)
            await self._store.run(_RAISE_VERSION, keys, [owner, msgspec.json.encode(stored)])
        return OwnedLog(stored, found[1], await self._read(keys, found[2]), keys, owner)

    async def append(self, owned_log: OwnedLog, position: int, entries: Sequence[Entry]) -> None:
        """With no entries it checks that the log is still ours, and renews it."""
        args = [owned_log.owner, self._retention_seconds, position, *map(msgspec.msgpack.encode, entries)]
        refusal = await self._store.run(_APPEND, owned_log.keys, args)  # type: ignore[arg-type]
        if refusal == b"taken":
            raise LogLost(
                409, "a newer call with this Idempotency-Key has taken the request over", retry_after=math.inf
            )
        if refusal:
            raise LogLost(503, "Redis has lost this request's token log")

    async def discard(self, owned_log: OwnedLog, *, even_if_used: bool = False) -> None:
        """Frees the key of a request that was refused, so that a corrected one may use it."""
        await self._store.run(_DISCARD, owned_log.keys, [owned_log.owner, int(even_if_used)])

    async def _read(self, keys: Sequence[str], length: int) -> list[Entry]:
        """In pages, as a long log would hold up both Redis and the event loop."""
        entries: list[Entry] = []
        while len(entries) < length:
            page = await self._store.run(_READ, keys, [len(entries), min(len(entries) + _PAGE, length) - 1])
            if not page:
                raise LogLost(503, "Redis has lost this request's token log")
            entries += (msgspec.msgpack.decode(each, type=Entry) for each in page)
        return entries
