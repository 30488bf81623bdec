"""The connection to Redis, and the names of its keys."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from baton.common.errors import RequestError, StartError, one_line

logger = logging.getLogger(__name__)

_CALL_SECONDS = 2.0
_OPTIONS: dict[str, Any] = {
    "socket_timeout": _CALL_SECONDS,
    "socket_connect_timeout": _CALL_SECONDS,
    "retry": Retry(NoBackoff(), 1),  # for a pooled connection that Redis has closed; every script is idempotent
    "protocol": 2,
}


class RedisAway(RequestError):
    def __init__(self, why: str) -> None:
        super().__init__(503, f"this needs Redis, which is {why}")


class Store:
    """Every operation is one Lua script: atomic, one round trip, and under one deadline."""

    def __init__(self, url: str | None, cluster: str) -> None:
        self._redis = _connect(url) if url else None
        self._prefix = cluster
        self._scripts: dict[str, Any] = {}
        self.is_up = bool(url)

    @property
    def is_configured(self) -> bool:
        return self._redis is not None

    def key(self, *parts: str) -> str:
        """A part that comes from a user must be a digest or a checked id."""
        return ":".join((self._prefix, *parts))

    async def run(self, script: str, keys: Sequence[str], args: Sequence[bytes | str | int] = ()) -> Any:
        if self._redis is None:
            raise RedisAway("not configured")
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                result = await self._scripts[script](keys, args)
        except (RedisError, OSError) as error:
            if self.is_up:
                logger.warning("Redis is away (%s). Only resumable requests and look-ups need it", one_line(error))
            self.is_up = False
            raise RedisAway("away") from None
        if not self.is_up:
            logger.info("Redis is back")
        self.is_up = True
        return result

    async def close(self) -> None:
        if self._redis:
            await self._redis.connection_pool.disconnect()


def _connect(url: str) -> Redis:
    try:
        parts = urlsplit(url)
        if not parts.scheme.endswith("+sentinel"):
            return Redis(connection_pool=BlockingConnectionPool.from_url(url, max_connections=64, **_OPTIONS))
        hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
        service, _, database = parts.path.strip("/").partition("/")
        if not service:
            raise ValueError("a Sentinel URL ends in the name of its service")
        options: dict[str, Any] = _OPTIONS | {"ssl": parts.scheme.startswith("rediss")}
        query: dict[str, Any] = dict(parse_qsl(parts.query))
        sentinel_password = query.pop("sentinel_password", None)
        sentinel = Sentinel(
            [(host.hostname or "", host.port or 26379) for host in hosts],
            sentinel_kwargs=options | query | {"password": sentinel_password, "socket_timeout": 0.5},
        )
        login: dict[str, Any] = {
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or None,
        }
        master: Redis = sentinel.master_for(service, db=int(database or 0), **(options | query | login))
        return master
    except (ValueError, TypeError):
        # Not quoted, as it may hold a password.
        forms = "redis://HOST:PORT, rediss://HOST:PORT or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
        raise StartError(f"--redis must have the form {forms}") from None
