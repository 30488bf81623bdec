"""Refusals in a real Redis."""

import json
import time
import uuid
from unittest.mock import patch

import pytest
from redis.asyncio import Redis

from baton.state.quarantine import Quarantine
from baton.state.store import Store


@pytest.fixture
async def store(redis):
    store = Store(redis.url, uuid.uuid4().hex)
    yield store
    await store.close()


@pytest.fixture
async def client(redis):
    async with Redis.from_url(redis.url) as client:
        yield client


def ended(**seconds_ago):
    """Stored refusals of two minutes."""
    return {
        key: json.dumps({"version": 1, "digest": key, "ends_ms": round((time.time() - ago) * 1000), "seconds": 120})
        for key, ago in seconds_ago.items()
    }


async def test_a_refusal_holds_and_doubles_across_routers(store):
    first, second = Quarantine(store, 3600), Quarantine(store, 3600)
    for giver, taker, seconds in ((first, second, 60), (second, first, 120), (first, second, 240)):
        assert giver.add("body") == seconds
        await giver.sync()
        await taker.sync()
        assert seconds - 30 < taker.seconds_left("body") <= seconds
        assert not taker.seconds_left("other")


async def test_a_refusal_that_has_ended_is_remembered_for_a_time(store, client):
    await client.hset(store.key("refusals"), mapping=ended(recent=100, old=4000))
    quarantine = Quarantine(store, 3600)
    await quarantine.sync()
    assert not quarantine.seconds_left("recent")
    assert await client.hkeys(store.key("refusals")) == [b"recent"]
    assert (quarantine.add("recent"), quarantine.add("old")) == (240, 60)


async def test_what_redis_has_lost_is_stored_again(store, client):
    quarantine = Quarantine(store, 3600)
    quarantine.add("body")
    await quarantine.sync()
    await client.delete(store.key("refusals"))
    for _ in range(2):
        await quarantine.sync()
    refusal = json.loads(await client.hget(store.key("refusals"), "body"))
    assert refusal.pop("ends_ms") == pytest.approx((time.time() + 60) * 1000, abs=30_000)
    assert refusal == {"version": 1, "digest": "body", "seconds": 60}
    assert await client.ttl(store.key("refusals")) > 3660


@patch("baton.state.quarantine._MAX_REFUSALS", 3)
async def test_those_that_end_last_are_kept(store, client):
    await client.hset(store.key("refusals"), mapping=ended(second=20, first=30, third=10))
    quarantine = Quarantine(store, 3600)
    quarantine.add("new")
    await quarantine.sync()
    assert set(await client.hkeys(store.key("refusals"))) == {b"new", b"second", b"third"}


async def test_the_set_of_earlier_releases_refuses_nobody_and_is_left_to_them(store, client):
    await client.zadd(store.key("quarantine"), {"body": time.time() + 3600})
    quarantine = Quarantine(store, 3600)
    await quarantine.sync()
    assert not quarantine.seconds_left("body")
    assert quarantine.add("body") == 60
    await quarantine.sync()
    assert await client.zrange(store.key("quarantine"), 0, -1) == [b"body"]
