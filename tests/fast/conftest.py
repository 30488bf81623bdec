import pytest

from harness.redis_server import RedisServer
from tests.support.stack import Stack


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
