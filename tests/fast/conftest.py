import socket
from unittest.mock import patch

import pytest

from harness.redis_server import RedisServer
from tests.support.stack import Stack


@pytest.fixture(scope="session", autouse=True)
def replies_without_delay():
    """The services run on uvloop, which sets TCP_NODELAY. On the tests' loop each reply would wait 40 ms without it."""
    create_server = socket.create_server

    def create_without_delay(*arguments, **options):
        listener = create_server(*arguments, **options)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    with patch("socket.create_server", create_without_delay):
        yield


@pytest.fixture(scope="session")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def stack(redis):
    async with Stack(redis.url) as stack:
        yield stack


@pytest.fixture(scope="session")
async def shared_stack(redis):
    async with Stack(redis.url) as stack:
        yield stack


@pytest.fixture(scope="session")
async def front(shared_stack):
    """A router with default settings, for tests that break nothing."""
    return await shared_stack.start()


@pytest.fixture(scope="session")
async def handing_off(front, shared_stack):
    """Another router for the same workers, which hands every request off."""
    return await shared_stack.add_router(disaggregate="always")
