"""Each request's record, written behind the token path. A record holds no prompt or output."""

import asyncio
import copy
import itertools
from collections.abc import Callable
from typing import Literal, get_args

import msgspec

from baton.state.quota import RECORD_LEDGER, Quota
from baton.state.record_index import RecordIndex
from baton.state.store import RedisAway, Store

State = Literal["queued", "prefilling", "transferring", "generating", "finished", "failed", "cancelled"]
FINAL_STATES = ("finished", "failed", "cancelled")
LIVE_STATES = tuple(state for state in get_args(State) if state not in FINAL_STATES)

MAX_BUFFERED = 10_000
_BATCH = 200
_FLUSH_SECONDS = 0.05

# Recovery may take a request back to any earlier state, so the legal transitions are all those out of a live
# state. Only a later epoch, which resuming starts, leaves a final one, and an earlier epoch changes nothing.
_WRITE = (
    RECORD_LEDGER
    + """
for i = 1, #KEYS / 2 do
  local key, ledger = KEYS[2 * i - 1], KEYS[2 * i]
  local epoch, final, record = tonumber(ARGV[3 * i]), ARGV[3 * i + 1], ARGV[3 * i + 2]
  local old = redis.call('HMGET', key, 'epoch', 'final')
  local old_epoch = tonumber(old[1]) or -1
  if epoch > old_epoch or (epoch == old_epoch and old[2] == '0') then
    redis.call('HSET', key, 'epoch', epoch, 'final', final, 'record', record)
    redis.call('EXPIRE', key, ARGV[1])
    charge(ledger, key, #record, ARGV[1], ARGV[2])
  end
end
"""
)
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
    version: int = 1

    def resumed(self, router: str, epoch: int) -> "Record":
        """A copy for its next owner, who counts the tokens afresh. A finished record stays final, and is not saved."""
        record = copy.deepcopy(self)
        record.router, record.epoch, record.prompt_tokens, record.output_tokens = router, epoch, 0, 0
        if record.state != "finished":
            record.state, record.error = "queued", None
            record.timeline = [step for step in record.timeline if step.state not in FINAL_STATES]
        return record


class Records:
    def __init__(self, store: Store, quota: Quota, on_drop: Callable[[], None]) -> None:
        self.index = RecordIndex(store, quota)
        self._store = store
        self._quota = quota
        self._on_drop = on_drop
        self._buffer: dict[str, Record] = {}
        self._writing: dict[str, Record] = {}
        self._dirty = asyncio.Event()

    def save(self, record: Record) -> None:
        """Never waits. The record is written as it stands then, so many changes cost one write."""
        if not self._store.is_configured:
            return
        self._buffer[record.id] = record
        if len(self._buffer) > MAX_BUFFERED:
            del self._buffer[next(iter(self._buffer))]
            self._on_drop()
        self._dirty.set()

    async def load(self, request_id: str) -> Record | None:
        # Before Redis is asked: by the time that it answers, a record may have been written and left these.
        found = [self._buffer.get(request_id), self._writing.get(request_id)]
        found += await self._read([request_id])
        return max(filter(None, found), key=lambda record: record.epoch, default=None)

    async def latest(self, *, failed: bool) -> list[Record]:
        """Of the requests that have ended, the newest first."""
        return await self._read(await self.index.latest(failed=failed))

    async def keep_flushing(self) -> None:
        while await self._dirty.wait():
            await asyncio.sleep(_FLUSH_SECONDS)
            self._dirty.clear()
            try:
                await self.flush()
            except RedisAway:
                await asyncio.sleep(0.5)
                self._dirty.set()

    async def flush(self) -> None:
        while self._buffer:
            self._writing = {key: self._buffer.pop(key) for key in list(itertools.islice(self._buffer, _BATCH))}
            keys: list[str] = []
            args: list[bytes | int] = [self._quota.retention_seconds, self._quota.record_bytes]
            for record in self._writing.values():
                keys += [self._store.key("request", record.id), self._quota.record_ledger(record.caller)]
                args += [record.epoch, int(record.state in FINAL_STATES), msgspec.json.encode(record)]
            try:
                await self._store.run(_WRITE, keys, args)
            except BaseException:
                for record in self._writing.values():
                    self.save(self._buffer.get(record.id, record))
                raise
            finally:
                self._writing = {}
        await self.index.flush()

    async def ask_cancel(self, record: Record) -> None:
        await self._store.run(_ASK_CANCEL, [self._store.key("cancels", record.router)], [record.id])

    async def take_cancels(self, router_id: str) -> list[str]:
        return [each.decode() for each in await self._store.run(_TAKE_CANCELS, [self._store.key("cancels", router_id)])]

    async def _read(self, request_ids: list[str]) -> list[Record]:
        stored = await self._store.run(_READ, [self._store.key("request", each) for each in request_ids])
        return [msgspec.json.decode(each, type=Record) for each in stored if each]
