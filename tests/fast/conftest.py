import os
import socket
from collections import deque
from unittest.mock import patch

import pytest

from baton.common import network
from harness.redis_server import RedisServer
from tests.support.stack import Stack


@pytest.fixture(scope="session", autouse=True)
def ports_of_its_own():
    """A port is free until its service listens, and again while that is down. A parallel test could take it then."""
    index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    size = len(network._SPARE_PORTS) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    own = network._SPARE_PORTS[index * size :][:size]
    with patch.multiple(network, _SPARE_PORTS=own, _given_ports=deque(maxlen=size // 10)):
        yield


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
