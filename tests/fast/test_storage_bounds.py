"""Each caller's room in Redis."""

import random
import uuid

import pytest

from baton.common.errors import RequestError
from baton.router.request.caller import Caller
from baton.scheduling.shares import Tenant
from baton.state.former_keys import FormerKeys
from baton.state.quota import KEY_BYTES, Quota
from baton.state.records import Record, Records
from baton.state.responses import Responses
from baton.state.store import Store
from baton.state.token_logs import Entry, TokenLogs
from harness.redis_server import RedisServer
from tests.support.stack import Stack, until

pytestmark = pytest.mark.thorough

ANN, BOB = (Caller(name, name, Tenant(name)) for name in ("ann", "bob"))


@pytest.fixture
async def store(redis):
    store = Store(redis.url, uuid.uuid4().hex)
    yield store
    await store.close()


@pytest.mark.parametrize("seed", range(3))
async def test_a_caller_keeps_exactly_its_newest_responses_that_fit(store, seed):
    quota, dice = Quota(store, 60, 16_000), random.Random(seed)
    responses, kept = Responses(store, quota, FormerKeys(store)), {ANN: {}, BOB: {}}
    for _ in range(60):
        caller, name = dice.choice([ANN, BOB]), str(dice.randrange(8))
        own, was_there = kept[caller], kept[caller].pop(name, None)
        if dice.random() < 0.2:
            assert await responses.delete(caller, name) == bool(was_there)
        else:
            own[name] = dice.randbytes(dice.randrange(1, 6000))
            await responses.save(caller, name, own[name])
            while sum(len(each) + KEY_BYTES for each in own.values()) > 12_000:
                del own[next(iter(own))]
        for name in map(str, range(8)):
            assert [await responses.load(each, name) for each in kept] == [each.get(name) for each in kept.values()]


async def test_logs_displace_only_their_callers_own_and_one_alone_is_bounded(store):
    logs = TokenLogs(store, Quota(store, 60, 16_000), FormerKeys(store))

    async def write(caller, key, entries):
        log = await logs.open(caller, key, "body", "req_1", resuming=False)
        for position in range(entries):
            await logs.append(log, position, [Entry(0, b"x" * 1000)])
        return log

    await write(BOB, b"first", 4)
    oldest, *_ = [await write(ANN, key, 4) for key in (b"first", b"second", b"third")]
    assert not await store._redis.exists(*oldest.keys[:2])
    assert len((await logs.open(ANN, b"second", "body", "req_1", resuming=True)).entries) == 4
    with pytest.raises(RequestError, match=r"token log is too large.*--max-stored-size"):
        await write(ANN, b"endless", 12)
    assert len((await logs.open(BOB, b"first", "body", "req_1", resuming=True)).entries) == 4


async def test_records_and_their_ids_displace_only_their_callers_own(store):
    quota = Quota(store, 60, 40_000)
    records, responses = Records(store, quota, int), Responses(store, quota, FormerKeys(store))
    await responses.save(ANN, "response", b"kept")
    for number, caller in enumerate(["bob", *["ann"] * 100]):
        records.save(Record(f"req_{number}", caller, "router", 0.0), "shared" if number < 2 else f"own {number}")
        await records.flush()
    assert [bool(await records.load(f"req_{number}")) for number in (0, 1, 100)] == [True, False, True]
    assert [await records.find_id("shared", [caller]) for caller in ("bob", "ann")] == ["req_0", None]
    assert await records.find_id("own 100", ["ann"]) == "req_100"
    assert len(await store._redis.keys(store.key("request*"))) < 10_000 / KEY_BYTES
    assert await responses.load(ANN, "response") == b"kept"


async def test_by_default_all_callers_together_cannot_fill_redis():
    with RedisServer("maxmemory 6mb", "maxmemory-policy noeviction") as redis:
        async with Stack(redis.url) as stack:
            front = await stack.start(api_key=("ann", "bob", "cat"))
            await until(lambda: front.router.quota.maxmemory)

            def respond(key, size):
                body = {"input": "Hi", "max_output_tokens": 1, "metadata": {"note": "x" * size}}
                return front.http.post("/v1/responses", json=body, headers={"x-api-key": key})

            quiet = (await respond("cat", 1)).json()
            for key in ("ann", "bob") * 16:
                assert (await respond(key, 200_000)).status_code == 200
            too_large = await respond("cat", 1_100_000)
            assert too_large.status_code == 413
            assert "--max-stored-size leaves a caller 1.0 MB" in too_large.json()["error"]["message"]
            assert (await front.http.get(f"/v1/responses/{quiet['id']}", headers={"x-api-key": "cat"})).json() == quiet
