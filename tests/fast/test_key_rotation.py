"""What a team owns belongs to its name, also where it was stored under the digest of a key."""

import hashlib

import msgspec
import pytest

from tests.support.stack import completion, until

pytestmark = pytest.mark.thorough

HELLO = {"input": "Hello", "max_output_tokens": 4}


def headers(key):
    return {"x-api-key": key}


def resume(front, key):
    return front.http.post("/v1/completions", json=completion(), headers=headers(key) | {"Idempotency-Key": "k"})


async def label_records(front, team):
    """An --api-key stores under its digest, as a team's key once did. Only the name in the records differs."""
    await front.router.records.flush()
    redis = front.router.store._redis
    for name in await redis.keys(front.router.store.key("request", "*")):
        record = msgspec.json.decode(await redis.hget(name, "record"))
        assert record["caller"] == hashlib.sha256(b"old").hexdigest()[:32]
        await redis.hset(name, "record", msgspec.json.encode(record | {"caller_name": team}))


@pytest.mark.parametrize("stored", ["by name", "by digest", "by digest, and rotated before the upgrade"])
async def test_a_team_loses_nothing_with_its_key(stack, tmp_path, stored):
    keys = tmp_path / "keys.yaml"

    def give(key):
        keys.write_text(f"- {{name: a, key: {key}}}\n- {{name: b, key: other}}\n- {{name: api-key-1, key: third}}\n")

    give("old")
    front = await stack.start(**{"keys": str(keys)} if stored == "by name" else {"api_key": ("old",)})
    response = (await front.http.post("/v1/responses", json=HELLO, headers=headers("old"))).json()
    first = await resume(front, "old")
    await front.router.records.flush()
    if stored == "by digest":
        upgraded = await stack.add_router(keys=str(keys))
        await until(lambda: not upgraded.router._former_keys._unstored)
    elif stored != "by name":
        await label_records(front, "a")
    give("new")
    front = await stack.add_router(keys=str(keys))

    path = f"/v1/responses/{response['id']}"
    records = [f"/v1/requests/{each}" for each in (response["id"], first.headers["X-Request-Id"])]
    for each in (path, f"{path}/input_items", *records):
        replies = [await front.http.get(each, headers=headers(key)) for key in ("new", "old", "other", "third")]
        assert [reply.status_code for reply in replies] == [200, 401, 404, 404]
    assert (await resume(front, "new")).json() == first.json()
    assert (await resume(front, "other")).json()["id"] != first.json()["id"]
    chained = HELLO | {"previous_response_id": response["id"]}
    assert (await front.http.post("/v1/responses", json=chained, headers=headers("new"))).status_code == 200
    deletes = [await front.http.delete(path, headers=headers(key)) for key in ("other", "new", "new")]
    assert [reply.status_code for reply in deletes] == [404, 200, 404]
