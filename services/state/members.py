"""Who is in the cluster. A member that stops its heartbeat expires."""

import contextlib
from typing import Any

import msgspec

from baton.common.errors import StartError
from baton.common.fingerprint import log_difference, log_part
from baton.state.store import NOW_MS, Store
from baton.v1.types_pb2 import Fingerprint

HEARTBEAT_SECONDS = 0.5
_LIFETIME_MS = 5000

# Members are left out of Redis's file, so an idle cluster writes nothing to disk.
_UNSAVED = "redis.set_repl(redis.REPL_REPLICA)\n"
_BEAT = f"""{_UNSAVED}{NOW_MS}
redis.call('ZREM', KEYS[2], '') -- a full Redis lets a script finish whose first write takes no memory
if ARGV[4] ~= '' then
  local fleet = redis.call('GET', KEYS[3])
  if fleet and fleet ~= ARGV[4] then return fleet end
  redis.call('SET', KEYS[3], ARGV[4], 'PX', ARGV[3])
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], now + ARGV[3], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
redis.call('PEXPIRE', KEYS[2], ARGV[3])
"""
_LIST = f"""{_UNSAVED}{NOW_MS}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], 0, now)) do redis.call('HDEL', KEYS[1], id) end
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
return redis.call('HVALS', KEYS[1])
"""
_LEAVE = _UNSAVED + "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('ZREM', KEYS[2], ARGV[1])"


class Member(msgspec.Struct, frozen=True):
    id: str
    role: str  # "router", "context" or "generation"
    address: str  # a worker's HOST:PORT, or a router's URL
    pid: int
    activity: dict[str, Any] = {}  # a router's queue, rates and recent recoveries
    version: int = 1


class Members:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys = [store.key("members"), store.key("member-expiry")]

    async def beat(self, member: Member, fingerprint: Fingerprint | None = None, version: str = "") -> None:
        """Raises StartError for a worker that cannot continue the logs of the live ones of its model's version."""
        mine = log_part(fingerprint).SerializeToString(deterministic=True) if fingerprint else b""
        keys = [*self._keys, self._store.key("log-fingerprint", version)]
        fleet = await self._store.run(_BEAT, keys, [member.id, msgspec.json.encode(member), _LIFETIME_MS, mine])
        if fleet and fingerprint:
            why = log_difference(fingerprint, Fingerprint.FromString(fleet))
            raise StartError(f"refused, as it differs from the cluster's workers: {why}")

    async def live(self) -> list[Member]:
        members = []
        for value in await self._store.run(_LIST, self._keys):
            with contextlib.suppress(msgspec.MsgspecError):  # one that cannot be read must not hide the others
                members.append(msgspec.json.decode(value, type=Member))
        return members

    async def leave(self, member_id: str) -> None:
        await self._store.run(_LEAVE, self._keys, [member_id])
