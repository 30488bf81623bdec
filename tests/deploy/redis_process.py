"""A real redis-server, started by the command that the chart or Compose gives it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from redis import AuthenticationError, ConnectionError, Redis

from harness.programs import serving


@contextlib.contextmanager
def running_redis(command: list[str], url: str, folder: Path, environment: dict[str, str]) -> Iterator[Redis]:
    """It listens on loopback at the port of `url`, and is killed in the end."""
    address = ["--bind", "127.0.0.1", "--port", urlsplit(url).port]
    options = {"cwd": folder, "env": {"PATH": os.environ["PATH"]} | environment}
    with serving(folder.with_name("redis.log"), *command, *address, **options) as server, Redis.from_url(url) as redis:

        def answers() -> bool:
            with contextlib.suppress(ConnectionError):
                return redis.ping()
            return False

        server.wait_until(answers, "Redis answers", 30)
        yield redis


def assert_keeps_its_data(command: list[str], url: str, folder: Path, environment: dict[str, str]) -> None:
    with running_redis(command, url, folder, environment) as redis:
        redis.set("response", "kept", ex=3600)
        assert redis.config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
        with Redis.from_url(f"redis://127.0.0.1:{urlsplit(url).port}") as stranger, pytest.raises(AuthenticationError):
            stranger.get("response")
    with running_redis(command, url, folder, environment) as redis:
        assert redis.get("response") == b"kept"
