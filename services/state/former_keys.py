"""The keys that each team has had. Version 1 of the stored formats names a team's data by the digest of its key."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import Collection
from typing import Protocol

import msgspec

from baton.state.store import RedisAway, Store, digest

logger = logging.getLogger(__name__)

_MOST_KEYS = 256  # of one team
_RETRY_SECONDS = 0.5
_KEY_DIGEST = re.compile(r"[0-9a-f]{32}")
_NOT_A_TEAM = re.compile(r"anyone|admin-key|api-key-\d+")

_ADD = """
local now = redis.call('TIME')[1]
for i, key in ipairs(KEYS) do
  redis.call('ZADD', key, 'NX', now, ARGV[i + 1])
  redis.call('ZREMRANGEBYRANK', key, 0, -ARGV[1] - 1)
end
"""
_REMOVE = "for _, key in ipairs(KEYS) do redis.call('ZREM', key, unpack(ARGV)) end"
_LIST = "return redis.call('ZREVRANGE', KEYS[1], 0, -1)"
_SCAN_RECORDS = """
if redis.call('EXISTS', KEYS[1]) == 1 then return 'done' end
local page, records = redis.pcall('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 500), {}
if page.err then return 'refused' end
for _, key in ipairs(page[2]) do records[#records + 1] = redis.call('HGET', key, 'record') or nil end
return {page[1], records}
"""
_MARK_SCANNED = "redis.call('SET', KEYS[1], 1)"


class Owner(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def credential(self) -> str: ...

    @property
    def label(self) -> str: ...

    @property
    def key_digests(self) -> tuple[str, ...]:
        """The digests of a team's keys. Empty for a caller that is not a team."""


class _Signature(msgspec.Struct):
    caller: str
    caller_name: str | None = None


class FormerKeys:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unstored: set[tuple[str, str]] = set()  # the names of teams, each with the digest of a key
        self._holders: dict[str, str] = {}  # the name of the caller that has each key now, by the key's digest
        self._unnamed: list[str] = []  # the digests under which callers that are no team store today
        self._has_scanned = False
        self._must_mark_scan = False
        self._scanning = asyncio.Lock()

    def note(self, callers: Collection[Owner]) -> None:
        """Takes every caller that has a key now."""
        self._holders = {key: caller.name for caller in callers for key in caller.key_digests or [caller.name]}
        self._unnamed = [caller.name for caller in callers if not caller.key_digests]
        if self._store.is_configured:
            self._unstored.update((team.label, key) for team in callers for key in team.key_digests)

    async def of(self, owner: Owner) -> list[str]:
        """Returns the digests of a team's keys, and of its former keys that nobody else has. Works on a full Redis."""
        if not (owner.key_digests and self._store.is_configured):
            return []
        await self._scan_once()
        unstored = [key for team, key in self._unstored if team == owner.label]
        stored = (each.decode() for each in await self._store.run(_LIST, [self._key(owner.label)]))
        former = (key for key in itertools.chain(unstored, stored) if self._holders.get(key, owner.name) == owner.name)
        return list(dict.fromkeys(itertools.chain(owner.key_digests, former)))

    async def keep_storing(self) -> None:
        while True:
            with contextlib.suppress(RedisAway):
                await self._flush()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _flush(self) -> None:
        if not (self._unstored and self._store.is_up):
            return
        await self._scan_once()
        news = set(self._unstored)
        teams, digests = zip(*news, strict=True)
        keys = list(map(self._key, teams))
        await self._store.run(_ADD, keys, [_MOST_KEYS, *digests])
        if self._unnamed:  # a team must not inherit their data when their keys are removed
            await self._store.run(_REMOVE, keys, self._unnamed)
        if self._must_mark_scan:
            await self._store.run(_MARK_SCANNED, [self._store.key("team-keys", "scanned")])
            self._must_mark_scan = False
        self._unstored -= news

    async def _scan_once(self) -> None:
        async with self._scanning:
            if self._unstored and not self._has_scanned:
                if not self._store.is_up:
                    raise RedisAway("away")
                await self._scan_records()
                self._has_scanned = True

    async def _scan_records(self) -> None:
        """Reads old records, once for each Redis, to learn which team had a key that was removed before the upgrade."""
        mark, cursor = [self._store.key("team-keys", "scanned")], b"0"
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", self._store.key("request", "req_")) + "*"
        while (page := await self._store.run(_SCAN_RECORDS, mark, [cursor, pattern])) != b"done":
            if page == b"refused":
                logger.warning("Redis refuses SCAN, so what teams stored with keys that they no longer have is lost")
                return
            cursor, records = page
            signatures = (msgspec.json.decode(each, type=_Signature) for each in records)
            self._unstored.update(
                (each.caller_name, each.caller)
                for each in signatures
                if each.caller_name
                and _KEY_DIGEST.fullmatch(each.caller)
                and not _NOT_A_TEAM.fullmatch(each.caller_name)
            )
            if cursor == b"0":
                self._must_mark_scan = True
                return

    def _key(self, team: str) -> str:
        return self._store.key("team-keys", digest(team))
