"""Bounds what each caller keeps in Redis. At its bound, a caller's new keys displace its own oldest ones."""

from typing import NamedTuple

from baton.common.errors import RequestError
from baton.common.sizes import format_size
from baton.state.store import Store

_WITHOUT_MAXMEMORY = 256 << 20
_CALLERS_PART = 2 / 3  # of maxmemory. The allocator, Redis's buffers and the cluster's own keys need the rest
_RECORDS_PART = 1 / 4  # of a caller's bound, kept apart so that ordinary requests displace no stored response
KEY_BYTES = 512  # what a key and its lines in a ledger take, whatever its value

# A ledger is a sorted set of keys by their expiry, and a hash of their sizes and total. Call `charge` after the write
# that it is for, as a full Redis checks only a script's first write.
_LEDGER = f"""
local function release(ledger, key)
  local size = redis.call('HGET', ledger .. ':sizes', key) or 0
  redis.call('ZREM', ledger, key)
  redis.call('HDEL', ledger .. ':sizes', key)
  return redis.call('HINCRBY', ledger .. ':sizes', 'total', 0 - size)
end

local function charge(ledger, key, size, seconds, most)
  local sizes, time = ledger .. ':sizes', redis.call('TIME')
  local now = time[1] * 1e6 + time[2]
  size = size + {KEY_BYTES}
  local total = redis.call('HINCRBY', sizes, 'total', size - (redis.call('HGET', sizes, key) or 0))
  redis.call('ZREM', ledger, key)
  local expired = redis.call('ZRANGEBYSCORE', ledger, 0, now, 'LIMIT', 0, 8)
  for _, each in ipairs(expired) do total = release(ledger, each) end
  while total > tonumber(most) do
    local oldest = redis.call('ZRANGEBYSCORE', ledger, 0, '+inf', 'LIMIT', 0, 1)[1]
    if not oldest then -- Redis may have evicted the set without the hash
      redis.call('DEL', sizes)
      redis.call('HSET', sizes, 'total', size)
      break
    end
    drop(oldest, ledger:match('[^:]*$'))
    total = release(ledger, oldest)
  end
  redis.call('HSET', sizes, key, size)
  redis.call('ZADD', ledger, now + seconds * 1e6, key)
  redis.call('EXPIRE', ledger, seconds)
  redis.call('EXPIRE', sizes, seconds)
end
"""
CONTENT_LEDGER = "local function drop(key) redis.call('DEL', key, key .. ':entries') end" + _LEDGER
# Callers that have used the same id share its key in the index.
RECORD_LEDGER = f"""
local function drop(key, caller)
  redis.call('HDEL', key, caller)
  if not redis.call('HGET', key, '*') or #redis.call('HVALS', key) < 2 then redis.call('DEL', key) end
end
{_LEDGER}"""


class Ledger(NamedTuple):
    key: str
    most_bytes: int

    def too_large(self, what: str) -> RequestError:
        room = format_size(self.most_bytes)
        return RequestError(413, f"{what} is too large to store: --max-stored-size leaves a caller {room} for these")


class Quota:
    def __init__(self, store: Store, retention_seconds: int, bytes_per_caller: int | None = None) -> None:
        self.retention_seconds = retention_seconds
        self.callers = 1
        self.maxmemory = 0
        self._store = store
        self._bytes_per_caller = bytes_per_caller

    @property
    def bytes_per_caller(self) -> int:
        """By default all callers together cannot fill Redis."""
        return self._bytes_per_caller or int(self.maxmemory * _CALLERS_PART / self.callers) or _WITHOUT_MAXMEMORY

    @property
    def record_bytes(self) -> int:
        return int(self.bytes_per_caller * _RECORDS_PART)

    def content(self, caller: str) -> Ledger:
        """Returns the ledger of a caller's responses and token logs."""
        return Ledger(self._store.key("ledger", "content", caller), self.bytes_per_caller - self.record_bytes)

    def record_ledger(self, caller: str) -> str:
        """Returns the key of the ledger of a caller's records and their aliases."""
        return self._store.key("ledger", "records", caller)
