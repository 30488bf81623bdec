"""Each request's record, written behind the token path. A record holds no prompt or output."""

import asyncio
import copy
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import msgspec

from baton.common.service_tier import ServiceTier
from baton.state.quota import RECORD_LEDGER, Quota
from baton.state.store import Store, digest
from baton.state.write_behind import flush_when_dirty

State = Literal["queued", "prefilling", "transferring", "generating", "finished", "failed", "cancelled"]
FINAL_STATES = ("finished", "failed", "cancelled")
LIVE_STATES = tuple(state for state in get_args(State) if state not in FINAL_STATES)

MAX_BUFFERED = 10_000
_BATCH = 200
_LISTED = 1000  # of the latest requests, and as many of the failed ones
_ANY_CALLER = "*"

# Recovery may take a request back to any earlier state, so the legal transitions are all those out of a live
# state. Only a later epoch, which resuming starts, leaves a final one, and an earlier epoch changes nothing.
# Sending a batch twice changes nothing. The batch is one JSON value, as redis-py takes microseconds for each argument.
_WRITE = f"""{RECORD_LEDGER}
local seconds, most = ARGV[1], ARGV[2]
for _, each in ipairs(cjson.decode(ARGV[3])) do
  local old = redis.call('HMGET', each.key, 'epoch', 'final')
  local old_epoch = tonumber(old[1]) or -1
  if each.epoch > old_epoch or (each.epoch == old_epoch and old[2] == '0') then
    redis.call('HSET', each.key, 'epoch', each.epoch, 'final', each.ended and 1 or 0, 'record', each.record)
    redis.call('EXPIRE', each.key, seconds)
    charge(each.ledger, each.key, #each.record, seconds, most)
  end
  for _, alias in ipairs(each.aliases) do
    redis.call('HSET', alias, each.caller, each.id, '{_ANY_CALLER}', each.id)
    redis.call('EXPIRE', alias, seconds)
    charge(each.ledger, alias, #each.caller + 2 * #each.id, seconds, most)
  end
  if each.ended then redis.call('ZADD', KEYS[1], each.ended, each.id) end
  if each.ended and each.failed then redis.call('ZADD', KEYS[2], each.ended, each.id) end
end
for _, list in ipairs(KEYS) do
  redis.call('ZREMRANGEBYRANK', list, 0, -{_LISTED} - 1)
  redis.call('EXPIRE', list, seconds)
end
"""
_FIND = "return redis.call('HMGET', KEYS[1], unpack(ARGV))"
_LIST = "return redis.call('ZREVRANGE', KEYS[1], 0, -1)"
_READ = """
local found = {}
for i, key in ipairs(KEYS) do found[i] = redis.call('HGET', key, 'record') end
return found
"""
_ASK_CANCEL = "redis.call('SADD', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], 60)"
_TAKE_CANCELS = "return redis.call('SPOP', KEYS[1], 1000)"


class Step(msgspec.Struct, omit_defaults=True):
    seconds: float  # since the request arrived
    state: State
    worker: str | None = None
    note: str | None = None


class Score(msgspec.Struct):
    """One way to serve a request, as placement saw it."""

    prefiller: str
    decoder: str
    missed_targets: int
    seconds: dict[str, float]


class Record(msgspec.Struct):
    id: str
    caller: str
    router: str
    created: float
    epoch: int = 0
    state: State = "queued"
    context_worker: str | None = None
    generation_workers: list[str] = []
    placement: str | None = None  # "disaggregated" or "local"
    placement_reason: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    timings: dict[str, float] = {}
    timeline: list[Step] = []
    error: str | None = None
    preemptions: int = 0
    response_id: str | None = None  # the `id` in the reply's body
    client_request_id: str | None = None  # the X-Request-Id that the client sent
    pulled_tokens: int = 0  # of `cached_tokens`, from another worker
    restored_tokens: int = 0  # of `cached_tokens`, from a tier
    scores: list[Score] = []  # of the winner and the runner-up
    prefill_workers: list[str] = []
    model: str | None = None
    adapters: dict[str, float] = {}  # their scales, by name
    caller_name: str | None = None
    service_tier: ServiceTier = ServiceTier.DEFAULT
    model_version: str = ""
    version: int = 1

    def resumed(self, router: str, epoch: int) -> "Record":
        """Returns a copy, without token counts, for the router that resumes it. A finished record stays finished."""
        record = copy.deepcopy(self)
        record.router, record.epoch, record.prompt_tokens, record.output_tokens = router, epoch, 0, 0
        if record.state != "finished":
            record.state, record.error = "queued", None
            record.timeline = [step for step in record.timeline if step.state not in FINAL_STATES]
        return record


class _Unwritten(msgspec.Struct):
    record: Record
    aliases: list[str] = []  # the keys of its other ids
    ended: float | None = None


class Records:
    def __init__(self, store: Store, quota: Quota, on_drop: Callable[[], None]) -> None:
        self._store = store
        self._quota = quota
        self._on_drop = on_drop
        self._lists = [store.key("requests", "recent"), store.key("requests", "failed")]
        self._buffer: dict[str, _Unwritten] = {}
        self._writing: dict[str, _Unwritten] = {}
        self._dirty = asyncio.Event()

    def save(self, record: Record, alias: str | None = None) -> None:
        """Never waits. The record is written as it stands then, so many changes cost one write.

        `alias` is one more id by which `find_id` is to find the request.
        """
        if not self._store.is_configured:
            return
        if not (unwritten := self._buffer.get(record.id)):
            unwritten = self._buffer[record.id] = _Unwritten(record)
            self._dirty.set()
            self._drop_oldest()
        unwritten.record, unwritten.ended = record, time.time() if record.state in FINAL_STATES else None
        if alias:
            unwritten.aliases.append(self._alias_key(alias))

    async def load(self, request_id: str) -> Record | None:
        # The buffers are read first, since a record may be written and leave them while Redis is answering.
        found = [each[request_id].record for each in (self._buffer, self._writing) if request_id in each]
        found += await self._read([request_id])
        return max(found, key=lambda record: record.epoch, default=None)

    async def find_id(self, alias: str, callers: Sequence[str] | None) -> str | None:
        """Returns the id of the latest request with this alias. It tries `callers` in order, and None means any."""
        key = self._alias_key(alias)
        for each in itertools.chain(reversed(self._buffer.values()), reversed(self._writing.values())):
            if key in each.aliases and (callers is None or each.record.caller in callers):
                return each.record.id
        found = await self._store.run(_FIND, [key], callers or [_ANY_CALLER])
        return next((each.decode() for each in found if each), None)

    async def latest(self, *, failed: bool) -> list[Record]:
        """Returns the records of the requests that have ended, the newest first."""
        return await self._read([each.decode() for each in await self._store.run(_LIST, [self._lists[failed]])])

    async def keep_flushing(self) -> None:
        await flush_when_dirty(self._dirty, self.flush)

    async def flush(self) -> None:
        quota = self._quota
        while self._buffer:
            self._writing = {key: self._buffer.pop(key) for key in list(itertools.islice(self._buffer, _BATCH))}
            batch = msgspec.json.encode(list(map(self._for_script, self._writing.values())))
            try:
                await self._store.run(_WRITE, self._lists, [quota.retention_seconds, quota.record_bytes, batch])
            except BaseException:
                self._put_back(self._writing)
                raise
            finally:
                self._writing = {}

    async def ask_cancel(self, record: Record) -> None:
        await self._store.run(_ASK_CANCEL, [self._store.key("cancels", record.router)], [record.id])

    async def take_cancels(self, router_id: str) -> list[str]:
        return [each.decode() for each in await self._store.run(_TAKE_CANCELS, [self._store.key("cancels", router_id)])]

    async def _read(self, request_ids: list[str]) -> list[Record]:
        stored = await self._store.run(_READ, [self._store.key("request", each) for each in request_ids])
        return [msgspec.json.decode(each, type=Record) for each in stored if each]

    def _for_script(self, unwritten: _Unwritten) -> dict[str, object]:
        record = unwritten.record
        return {
            "id": record.id,
            "key": self._store.key("request", record.id),
            "caller": record.caller,
            "ledger": self._quota.record_ledger(record.caller),
            "epoch": record.epoch,
            "record": msgspec.json.encode(record).decode(),
            "aliases": unwritten.aliases,
            "ended": unwritten.ended is not None and str(unwritten.ended),  # Lua takes JSON's null for true
            "failed": record.state == "failed",
        }

    def _put_back(self, older: dict[str, _Unwritten]) -> None:
        for request_id in older.keys() & self._buffer.keys():
            self._buffer[request_id].aliases += older[request_id].aliases
        self._buffer = older | self._buffer
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        while len(self._buffer) > MAX_BUFFERED:
            del self._buffer[next(iter(self._buffer))]
            self._on_drop()

    def _alias_key(self, alias: str) -> str:
        return self._store.key("request-id", digest(alias))
