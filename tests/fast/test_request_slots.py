"""Renewal keeps Redis's count of a team's requests equal to the routers' own."""

import asyncio
import secrets

import pytest

from baton.state.request_slots import RequestSlots
from baton.state.store import Store


@pytest.fixture
async def store(redis):
    store = Store(redis.url, secrets.token_hex(4))
    yield store
    await store.close()


def another_router_has_room(store):
    return RequestSlots(store).take("team", 1, "second", "call")


@pytest.mark.parametrize("fault", ["away", "lost its data"])
async def test_a_slot_that_redis_lacks_counts_again(store, fault):
    slots = RequestSlots(store)
    store.is_up = fault != "away"
    assert await slots.take("team", 1, "first", "call")
    for key in await store._redis.keys(store.key("*")):
        await store._redis.delete(key)
    store.is_up = True
    await slots.renew()
    assert not await another_router_has_room(store)


async def test_a_slow_renewal_does_not_bring_back_a_slot_that_was_freed(store, monkeypatch):
    slots, run = RequestSlots(store), store.run
    assert await slots.take("team", 1, "first", "call")

    async def run_late(*arguments):
        monkeypatch.undo()
        await asyncio.sleep(0.05)
        return await run(*arguments)

    monkeypatch.setattr(store, "run", run_late)
    await asyncio.gather(slots.renew(), slots.free("team", "first", "call"))
    assert await another_router_has_room(store)
