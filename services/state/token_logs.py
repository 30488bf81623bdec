"""The stored outputs of resumable requests. The router that opened a log last is its only owner."""

import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

import msgspec
import numpy as np

from baton.common.errors import RequestError
from baton.common.service_tier import ServiceTier
from baton.state import usage
from baton.state.former_keys import FormerKeys, Owner
from baton.state.quota import CONTENT_LEDGER, KEY_BYTES, Quota
from baton.state.store import Store
from baton.v1.types_pb2 import Output

_VERSION = 2  # version 1 has logprobs in vLLM's own schema
_PAGE = 1000
_LOST = "Redis has lost this request's token log, or the caller's newer ones have displaced it"

_FIND = "for _, key in ipairs(KEYS) do if redis.call('EXISTS', key) == 1 then return key end end"
# The keys are the head, the entries and the ledger. Redis may evict one without the others.
_OPEN = f"""{CONTENT_LEDGER}
local head = redis.call('HGET', KEYS[1], 'head')
local is_cut = redis.call('LLEN', KEYS[2]) < (tonumber(redis.call('HGET', KEYS[1], 'length')) or 0)
if not head or is_cut then
  if ARGV[5] == '1' then return 'missing' end
  head = ARGV[1]
  redis.call('HSET', KEYS[1], 'head', head, 'body', ARGV[2], 'epoch', 0, 'length', 0, 'size', ARGV[7])
  redis.call('DEL', KEYS[2])
elseif redis.call('HGET', KEYS[1], 'body') ~= ARGV[2] then
  return 'other body'
end
redis.call('HSET', KEYS[1], 'owner', ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
redis.call('EXPIRE', KEYS[2], ARGV[4])
charge(KEYS[3], KEYS[1], redis.call('HGET', KEYS[1], 'size') or 0, ARGV[4], ARGV[6])
return {{head, redis.call('HINCRBY', KEYS[1], 'epoch', 1), redis.call('LLEN', KEYS[2])}}
"""
_READ = "return redis.call('LRANGE', KEYS[2], ARGV[1], ARGV[2])"
# ARGV[3] is where the entries belong, so sending them twice adds them, and their usage in ARGV[5], once.
_APPEND = f"""{CONTENT_LEDGER}{usage.ADD_USAGE}
local owner, size = unpack(redis.call('HMGET', KEYS[1], 'owner', 'size'))
if not owner then return 'missing' end
if owner ~= ARGV[1] then return 'taken' end
local present = redis.call('LLEN', KEYS[2]) - ARGV[3]
if present < 0 then return 'missing' end
size = tonumber(size) or 0
for i = 6 + present, #ARGV do size = size + #ARGV[i] + 4 end
if size + {KEY_BYTES} > tonumber(ARGV[4]) then return 'too large' end
for i = 6 + present, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
if present == 0 then add_usage(ARGV[5]) end
redis.call('HSET', KEYS[1], 'length', ARGV[3] + #ARGV - 5, 'size', size)
redis.call('EXPIRE', KEYS[1], ARGV[2])
redis.call('EXPIRE', KEYS[2], ARGV[2])
charge(KEYS[3], KEYS[1], size, ARGV[2], ARGV[4])
"""
_DISCARD = f"""{CONTENT_LEDGER}
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] and (ARGV[2] == '1' or redis.call('EXISTS', KEYS[2]) == 0) then
  drop(KEYS[1])
  release(KEYS[3], KEYS[1])
end
"""


class Head(msgspec.Struct, frozen=True):
    """The values that make a replayed reply equal to the first one."""

    request_id: str
    created: int
    id_seed: int
    version: int = _VERSION
    utc_offset: int | None = None  # of the first router, in seconds
    service_tier: ServiceTier = ServiceTier.DEFAULT

    @property
    def local_time(self) -> datetime:
        zone = None if self.utc_offset is None else timezone(timedelta(seconds=self.utc_offset))
        return datetime.fromtimestamp(self.created, zone)


class Entry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    prompt: int  # its position in the request
    output: bytes  # a baton.v1.Output
    prompt_digest: bytes | None = None  # of its model and tokens, with a prompt's first output
    model_version: str | None = None  # with a prompt's first output. The digest is then of its tokens alone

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
    caller: str

    @property
    def model_version(self) -> str | None:
        """The version that has written the entries, if there are any and they name it."""
        return self.entries[0].model_version if self.entries else None


class TokenLogs:
    def __init__(self, store: Store, quota: Quota, former_keys: FormerKeys) -> None:
        self._store = store
        self._quota = quota
        self._former_keys = former_keys

    async def open(
        self,
        caller: Owner,
        key: bytes,
        body_digest: str,
        request_id: str,
        service_tier: ServiceTier = ServiceTier.DEFAULT,
        *,
        resuming: bool,
    ) -> OwnedLog:
        self._store.require_room()
        name, ledger = await self._name(caller, key), self._quota.content(caller.name)
        keys, owner = [name, f"{name}:entries", ledger.key], secrets.token_hex(8)
        head = Head(
            request_id, int(time.time()), secrets.randbits(63), _VERSION, time.localtime().tm_gmtoff, service_tier
        )
        args: list[bytes | str | int] = [msgspec.json.encode(head), body_digest, owner, self._quota.retention_seconds]
        # The head has a key of its own, beside that of the entries.
        found = await self._store.commit(_OPEN, keys, [*args, int(resuming), ledger.most_bytes, KEY_BYTES])
        if found == b"missing":
            raise RequestError(410, "there is nothing to resume: this Idempotency-Key is unknown or has expired")
        if found == b"other body":
            raise RequestError(422, "this Idempotency-Key was used for a different request")
        stored = msgspec.json.decode(found[0], type=Head)
        if stored.version > _VERSION:
            raise RequestError(503, "a newer release of Baton stored this request; send it to a newer router")
        return OwnedLog(stored, found[1], await self._read(keys, found[2]), keys, owner, caller.name)

    async def append(
        self, owned_log: OwnedLog, position: int, entries: Sequence[Entry], used: usage.Entry | None = None
    ) -> None:
        """Stores the entries and their usage together. With no entries it checks and renews our hold on the log."""
        ledger, run = self._quota.content(owned_log.caller), self._store.commit if entries else self._store.run
        args: list[bytes | str | int] = [owned_log.owner, self._quota.retention_seconds, position, ledger.most_bytes]
        args.append(usage.for_script(self._store, [used] if used else []))
        refusal = await run(_APPEND, owned_log.keys, [*args, *map(msgspec.msgpack.encode, entries)])
        if refusal == b"too large":
            raise ledger.too_large("the token log")
        if refusal == b"taken":
            raise RequestError(
                409, "a newer call with this Idempotency-Key has taken the request over", retry_after=math.inf
            )
        if refusal:
            raise RequestError(503, _LOST)

    async def discard(self, owned_log: OwnedLog, *, even_if_used: bool = False) -> None:
        """Frees the key of a request that was refused, so that a corrected one may use it."""
        await self._store.run(_DISCARD, owned_log.keys, [owned_log.owner, int(even_if_used)])

    async def _name(self, caller: Owner, key: bytes) -> str:
        """Returns the log's key in Redis. A log that was begun under the digest of a team's key keeps that name."""
        names = [
            self._store.key("log", hashlib.sha256(credential.encode() + b"\0" + key).hexdigest())
            for credential in (caller.credential, *await self._former_keys.of(caller))
        ]
        found = await self._store.run(_FIND, names) if len(names) > 1 else None
        return found.decode() if found else names[0]

    async def _read(self, keys: Sequence[str], length: int) -> list[Entry]:
        """Reads in pages, since a long log would hold up both Redis and the event loop."""
        entries: list[Entry] = []
        while len(entries) < length:
            page = await self._store.run(_READ, keys, [len(entries), min(len(entries) + _PAGE, length) - 1])
            if not page:
                raise RequestError(503, _LOST)
            entries += (msgspec.msgpack.decode(each, type=Entry) for each in page)
        return entries
