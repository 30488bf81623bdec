"""Which digests of keys find a team's data."""

import asyncio
import json
import secrets

import pytest

from baton.router.request.caller import Caller
from baton.scheduling.shares import Tenant
from baton.state.former_keys import FormerKeys
from baton.state.quota import Quota
from baton.state.responses import Responses
from baton.state.store import Store
from harness.redis_server import RedisServer
from tests.support.stack import until

OLDEST, OLD, NEW = "a" * 32, "b" * 32, "c" * 32


def team(name, *digests):
    return Caller(f"team-{name}", f"team-{name}", Tenant(name), name, key_digests=digests)


def unnamed(digest):
    return Caller(digest, digest, Tenant(digest), "api-key-1")


@pytest.fixture
async def store(redis):
    store = Store(redis.url, secrets.token_hex(4))
    yield store
    await store.close()


async def restart(store, *callers):
    keys = FormerKeys(store)
    keys.note(callers)
    storing = asyncio.create_task(keys.keep_storing())
    await until(lambda: not keys._unstored)
    storing.cancel()
    return keys


@pytest.mark.parametrize("heir", [unnamed(OLD), team("dev", OLD)])
async def test_a_key_that_another_caller_has_now_finds_nothing_for_its_former_team(store, heir):
    await restart(store, team("ops", OLDEST, OLD))
    keys, ops = FormerKeys(store), team("ops", NEW)
    keys.note([ops, heir])
    assert await keys.of(ops) == [NEW, OLDEST]


async def test_what_an_api_key_stored_stays_hidden_when_that_key_is_gone(store):
    ops = team("ops", NEW)
    await restart(store, team("ops", OLDEST, OLD))
    await restart(store, ops, unnamed(OLD))
    assert await (await restart(store, ops)).of(ops) == [NEW, OLDEST]


async def test_a_team_reads_and_deletes_in_a_full_redis():
    with RedisServer() as redis:
        store, ops = Store(redis.url, "full"), team("ops", NEW)
        keys = FormerKeys(store)
        responses = Responses(store, Quota(store, 60), keys)
        owners = {"oldest": unnamed(OLDEST), "old": unnamed(OLD), "new": ops}
        for name, owner in owners.items():
            await responses.save(owner, name, b"reply")
        await store._redis.hset("full:request:req_1", "record", json.dumps({"caller": OLDEST, "caller_name": "ops"}))
        await store._redis.config_set("maxmemory", 1)
        keys.note([team("ops", OLD)])
        keys.note([ops])
        storing = asyncio.create_task(keys.keep_storing())
        await until(lambda: store.state == "full")
        for name in owners:
            assert await responses.load(ops, name) == b"reply"
            assert await responses.delete(ops, name)
            assert await responses.load(ops, name) is None
        await store._redis.config_set("maxmemory", 0)
        await until(lambda: not keys._unstored)
        storing.cancel()
        assert set(await (await restart(store, ops)).of(ops)) == {OLDEST, OLD, NEW}
        await store.close()
