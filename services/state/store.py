"""The connection to Redis, and the names of its keys."""

import asyncio
import contextlib
import hashlib
import logging
import math
import re
from collections.abc import Awaitable, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from baton.common.errors import RequestError, StartError, one_line

logger = logging.getLogger(__name__)

_CALL_SECONDS = 2.0
_SENTINEL_SECONDS = 0.4  # so that a call outlasts several silent ones
_CONNECTIONS = 64
_OPTIONS: dict[str, Any] = {
    "socket_timeout": None,  # `Store.run` has the deadline, and this one would cost a task for each write
    "socket_connect_timeout": _CALL_SECONDS,
    # For a pooled connection that Redis has closed; every script is idempotent.
    "retry": Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),
    "protocol": 2,
}
_SENTINEL_OPTIONS: dict[str, Any] = {"socket_timeout": _SENTINEL_SECONDS, "socket_connect_timeout": _SENTINEL_SECONDS}
_MISCONF = re.compile(r"MISCONF.*?(?= script:|\. |$)")
_OFF = "not configured"
_FLUSH_POLL_SECONDS = 0.002

# The start of a script that needs the time. Expiry goes by Redis's clock, so the services' clocks need not agree.
NOW_MS = "local time = redis.call('TIME') local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"
# Once a write to disk has failed, Redis refuses even a DEL of nothing, and says why.
_FILE_STATE = """
redis.call('DEL', KEYS[1])
local info = redis.pcall('INFO', 'persistence')
local function field(name) return type(info) == 'string' and tonumber(info:match(name .. ':(%d+)')) or 0 end
return {field('aof_current_size'), field('aof_buffer_length')}
"""


class RedisAway(RequestError):
    def __init__(self, why: str, cause: str = "") -> None:
        """`cause` is for operators."""
        super().__init__(503, f"this needs Redis, which is {why}", retry_after=math.inf if why == _OFF else None)
        self.cause = cause


def digest(text: str) -> str:
    """Makes any text safe to use as a part of a key."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class Store:
    """Every operation is one Lua script: atomic, one round trip, and under one deadline."""

    def __init__(self, url: str | None, cluster: str) -> None:
        self._redis = _connect(url) if url else None
        self._prefix = cluster
        self._scripts: dict[str, Any] = {}
        self._connections = asyncio.Semaphore(_CONNECTIONS)  # Sentinel's pool would raise rather than wait
        self.is_up = bool(url)
        self._lack: str | None = None  # says that Redis is out of memory or disk

    @property
    def is_configured(self) -> bool:
        return self._redis is not None

    @property
    def state(self) -> str:
        return "off" if not self.is_configured else "away" if not self.is_up else "full" if self._lack else "up"

    def require_room(self) -> None:
        """Raises RedisAway if Redis is known to take no writes, so that a request is refused before its work."""
        if self.state != "up":
            raise RedisAway({"off": _OFF, "away": "away"}.get(self.state) or str(self._lack))

    def note_room(self) -> None:
        if self._lack:
            logger.info("Redis takes writes again")
        self._lack = None

    def key(self, *parts: str) -> str:
        """A part that comes from a user must be a digest or a checked id."""
        return ":".join((self._prefix, *parts))

    async def run(self, script: str, keys: Sequence[str], args: Sequence[bytes | str | int] = ()) -> Any:
        if self._redis is None:
            raise RedisAway(_OFF)
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        try:
            async with asyncio.timeout(_CALL_SECONDS), self._connections:
                result = await _cancellable(self._scripts[script](keys, args))
        except Exception as error:
            if lack := _lack_of_room(error):
                if not self._lack:
                    logger.error("Redis is %s. Requests that ask to be stored are refused", lack)
                self.is_up, self._lack = True, lack
                raise RedisAway(lack, one_line(error)) from None
            if self.is_up:
                logger.warning("Redis is away (%s). Only look-ups and what asks to be stored need it", one_line(error))
            self.is_up = False
            if "read only" in str(error).lower():  # after a failover the same address leads to the new primary
                with contextlib.suppress(Exception):
                    await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise RedisAway("away", one_line(error)) from None
        if not self.is_up:
            logger.info("Redis is back")
        self.is_up = True
        return result

    async def commit(self, script: str, keys: Sequence[str], args: Sequence[bytes | str | int] = ()) -> Any:
        """Runs a script, and waits until its writes are in Redis's file. Use it before telling a client of a write."""
        result = await self.run(script, keys, args)
        await self.wait_until_on_file()
        return result

    async def wait_until_on_file(self) -> None:
        """Redis answers a write even when it could not append it to its file, or has put that off for a slow disk."""
        keys = [self.key("probe")]
        size, waiting = await self.run(_FILE_STATE, keys)
        wanted = size + waiting
        try:
            async with asyncio.timeout(2 * _CALL_SECONDS):  # Redis puts it off for 2 s at most
                while waiting and size < wanted:
                    await asyncio.sleep(_FLUSH_POLL_SECONDS)
                    size, waiting = await self.run(_FILE_STATE, keys)
        except TimeoutError:
            raise RedisAway("waiting for its disk") from None

    async def close(self) -> None:
        if self._redis:
            await self._redis.connection_pool.disconnect()


def _lack_of_room(error: Exception) -> str | None:
    if not isinstance(error, exceptions.ResponseError):
        return None
    if found := _MISCONF.search(str(error)):
        return f"unable to write to its disk ({found[0]})"
    return "full (OOM: it has reached its maxmemory)" if "'maxmemory'" in str(error) else None


async def _cancellable(call: Awaitable[Any]) -> Any:
    """redis-py can swallow a cancel that comes as a write ends, and its caller would then run for ever."""
    task = asyncio.current_task()
    assert task
    cancels = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > cancels:
            raise asyncio.CancelledError


def _connect(url: str) -> Redis:
    try:
        parts = urlsplit(url)
        if not parts.scheme.endswith("+sentinel"):
            return _checked(Redis.from_url(url, **_OPTIONS))
        hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
        service, _, database = parts.path.strip("/").partition("/")
        if not service:
            raise ValueError("a Sentinel URL ends in the name of its service")
        options: dict[str, Any] = _OPTIONS | {"ssl": parts.scheme.startswith("rediss")}
        query: dict[str, Any] = dict(parse_qsl(parts.query))
        sentinel_password = query.pop("sentinel_password", None)
        sentinel = Sentinel(
            [(host.hostname or "", host.port or 26379) for host in hosts],
            sentinel_kwargs=options | query | {"password": sentinel_password} | _SENTINEL_OPTIONS,
        )
        login: dict[str, Any] = {
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or None,
        }
        return _checked(sentinel.master_for(service, db=int(database or 0), **(options | query | login)))
    except (ValueError, TypeError):
        # Not quoted, as it may hold a password.
        forms = "redis://HOST:PORT, rediss://HOST:PORT or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
        raise StartError(f"--redis must have the form {forms}, with only options that redis-py knows") from None


def _checked(redis: Redis) -> Redis:
    """A URL's options are otherwise first read when it connects."""
    pool = redis.connection_pool
    pool.connection_class(**pool.connection_kwargs)
    return redis
