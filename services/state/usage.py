"""The ledger of what each team has used, with one row for each day, team, model, model version and tier."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterable
from datetime import date

import msgspec

from baton.state.store import RedisAway, Store
from baton.state.write_behind import flush_when_dirty

logger = logging.getLogger(__name__)

DIMENSIONS = ("day", "team", "model", "model_version", "service_tier")
COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")

_WRITER_SECONDS = 30 * 86400  # for this long after a writer's last write, Redis knows a repeat of it

# For a script that adds what `for_script` has encoded. Lua's own conversion to text would round above 14 digits.
ADD_USAGE = """
local function add_usage(rows)
  for _, row in ipairs(cjson.decode(rows)) do
    local key, field, counts = unpack(row)
    local old = cjson.decode(redis.call('HGET', key, field) or '[0,0,0,0]')
    for i, count in ipairs(counts) do counts[i] = string.format('%.0f', old[i] + count) end
    redis.call('HSET', key, field, '[' .. table.concat(counts, ',') .. ']')
  end
end
"""
_ADD_ONCE = f"""{ADD_USAGE}
if tonumber(ARGV[1]) > tonumber(redis.call('GET', KEYS[1]) or -1) then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', {_WRITER_SECONDS})
  add_usage(ARGV[2])
end
"""
# It returns the rows whose fields start with ARGV[1] as one JSON value, which is far quicker to read than many.
_READ = """
local all, rows = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #all, 2 do
  if all[i]:sub(1, #ARGV[1]) == ARGV[1] then rows[#rows + 1] = '[' .. all[i] .. ',' .. all[i + 1] .. ']' end
end
return '[' .. table.concat(rows, ',') .. ']'
"""


class Entry(msgspec.Struct, gc=False):
    """A row of the ledger, or something to add to one."""

    day: str  # in UTC, as YYYY-MM-DD
    caller: str  # who may see it. Unlike `team`, it tells apart two unnamed keys that have had the same label
    team: str
    model: str
    model_version: str
    service_tier: str
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # of `input_tokens`
    output_tokens: int = 0

    @property
    def row(self) -> tuple[str, ...]:
        return self.day, self.caller, self.team, self.model, self.model_version, self.service_tier

    @property
    def counts(self) -> tuple[int, ...]:
        return self.requests, self.input_tokens, self.cached_tokens, self.output_tokens

    def add(self, other: "Entry", sign: int = 1) -> None:
        self.requests += sign * other.requests
        self.input_tokens += sign * other.input_tokens
        self.cached_tokens += sign * other.cached_tokens
        self.output_tokens += sign * other.output_tokens

    def shown(self) -> dict[str, str | int]:
        return {name: getattr(self, name) for name in (*DIMENSIONS, *COUNTS)}


def for_script(store: Store, entries: Iterable[Entry]) -> bytes:
    return msgspec.json.encode(
        [(_day_key(store, each.day), msgspec.json.encode(each.row[1:]).decode(), each.counts) for each in entries]
    )


class UsageLedger:
    """Sums this router's usage in memory, and adds the sums to Redis behind the token path."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = secrets.token_hex(16)
        self._number = 0
        self._waiting: dict[tuple[str, ...], Entry] = {}
        self._unconfirmed: list[Entry] = []  # Redis may have these, so they are only sent again under the same number
        self._dirty = asyncio.Event()
        self._flushing = asyncio.Lock()

    def add(self, entry: Entry) -> None:
        """Never waits. While Redis is away, the memory that this takes grows with the rows, not with the requests."""
        if self._store.is_configured:
            merge(self._waiting, entry)
            self._dirty.set()

    async def add_once(self, writer: str, number: int, entries: Iterable[Entry]) -> None:
        """Does nothing if `writer` has already added this number or a higher one. Returns once it is on file."""
        rows: dict[tuple[str, ...], Entry] = {}
        for entry in entries:
            merge(rows, entry)
        key = self._store.key("usage-writer-v1", writer)
        await self._store.commit(_ADD_ONCE, [key], [number, for_script(self._store, rows.values())])

    async def read(self, day: date, caller: str | None) -> list[Entry]:
        """Returns one caller's rows, or with None everyone's."""
        start = msgspec.json.encode([caller] if caller else [])[:-1]
        rows = await self._store.run(_READ, [_day_key(self._store, day.isoformat())], [start])
        return [Entry(day.isoformat(), *names, *counts) for names, counts in msgspec.json.decode(rows) if any(counts)]

    async def keep_flushing(self) -> None:
        await flush_when_dirty(self._dirty, self.flush)

    async def flush(self) -> None:
        """Returns once all that was added before the call is on file."""
        async with self._flushing:
            await self._send_unconfirmed()
            self._unconfirmed, self._waiting = list(self._waiting.values()), {}
            await self._send_unconfirmed()

    async def close(self) -> None:
        with contextlib.suppress(RedisAway):
            await self.flush()
        for entry in (*self._unconfirmed, *self._waiting.values()):
            logger.error("Redis has not confirmed this usage: %s", msgspec.json.encode(entry.shown()).decode())

    async def _send_unconfirmed(self) -> None:
        if self._unconfirmed:
            await self.add_once(self._writer, self._number, self._unconfirmed)
            self._unconfirmed = []
            self._number += 1


def merge(rows: dict[tuple[str, ...], Entry], entry: Entry) -> None:
    if row := rows.get(entry.row):
        row.add(entry)
    else:
        rows[entry.row] = msgspec.structs.replace(entry)


def _day_key(store: Store, day: str) -> str:
    return store.key("usage-v1", day)
