"""Named keys: their rights, their limits and their shares."""

import asyncio

import pytest

from baton.router.front.http import auth
from harness.scripted import MODEL
from tests.support.stack import Stack, completion, until
from tests.support.world import simulate

pytestmark = pytest.mark.thorough

KEYS = f"""
- {{name: search, key: secret-1, tokens_per_minute: 600}}
- {{name: support, key: [secret-2, secret-3], models: [{MODEL}], admin: yes}}
- {{name: elsewhere, key: secret-4, models: other}}
"""


def key(number):
    return {"Authorization": f"Bearer secret-{number}"}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.yaml").write_text(KEYS)
    return tmp_path / "keys.yaml"


async def test_keys_have_their_models_and_rights_and_show_only_by_name(stack, keys):
    front = await stack.start(keys=str(keys))
    replies = [await front.http.post("/v1/completions", json=completion(), headers=key(each)) for each in (2, 3, 4, 5)]
    assert [reply.status_code for reply in replies] == [200, 200, 403, 401]
    assert (await front.http.get("/v1/models", headers=key(4))).json()["data"] == []
    assert [(await front.http.get("/admin/cluster", headers=key(each))).status_code for each in (1, 2)] == [403, 200]
    record = await front.http.get(f"/v1/requests/{replies[0].headers['x-request-id']}", headers=key(2))
    assert record.json()["caller"] == "support"
    metrics = (await front.http.get("/metrics", headers=key(2))).text
    assert f'baton_key_tokens_total{{key="support",kind="output",model="{MODEL}"}} 16.0' in metrics
    assert "secret" not in metrics


async def test_the_file_is_reread_and_a_bad_one_keeps_the_old_keys(stack, keys, monkeypatch, caplog):
    monkeypatch.setattr(auth, "_REREAD_SECONDS", 0.01)
    caplog.set_level("INFO", "baton")
    front = await stack.start(keys=str(keys))

    async def statuses():
        return [(await front.http.get("/v1/models", headers=key(each))).status_code for each in (1, 9)]

    keys.write_text("- {name: new, key: secret-9")
    await until(lambda: "Keeping the old keys" in caplog.text)
    assert await statuses() == [200, 401]
    keys.write_text("- {name: new, key: secret-9}")
    await until(lambda: "Read the new --keys" in caplog.text)
    assert await statuses() == [401, 200]
    assert "secret" not in caplog.text


async def test_a_limit_holds_across_routers_and_what_was_not_used_comes_back(stack, keys):
    first, second = await stack.start(keys=str(keys)), await stack.add_router(keys=str(keys))

    async def post(front, **fields):
        return await front.http.post("/v1/completions", json=completion(**fields), headers=key(1))

    ends_at_once = await post(first, prompt=[101], max_tokens=500)
    assert ends_at_once.headers["x-ratelimit-remaining-tokens"] == "99"
    await asyncio.sleep(0.1)
    granted = await post(first, prompt=[1000] * 450)
    assert (granted.status_code, granted.headers["x-ratelimit-limit-tokens"]) == (200, "600")
    refused = await post(second, prompt=[1000] * 450, stream=True)
    assert (refused.status_code, "'search' has 600 tokens a minute" in refused.text) == (429, True)
    assert 20 < int(refused.headers["retry-after"]) <= 32
    assert 35 < float(refused.headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 46
    assert (await post(second)).status_code == 200
    assert "prompts alone have more" in (await post(second, prompt=[[1000] * 400] * 2)).text
    assert (await second.http.post("/v1/completions", json=completion(prompt=[1000] * 700), headers=key(2))).is_success


async def test_without_redis_a_router_holds_the_limit_alone(keys):
    async with Stack(None) as stack:
        worker = (await stack.add_worker("generation")).worker
        front = await stack.add_router(keys=str(keys), workers=(f"127.0.0.1:{worker.settings.port}",))
        body = completion(prompt=[1000] * 400)
        replies = await asyncio.gather(*(front.http.post("/v1/completions", json=body, headers=key(1)) for _ in "ab"))
        assert sorted(reply.status_code for reply in replies) == [200, 429]


@pytest.mark.parametrize(("workers", "weight", "streams"), [(1, 1, 256), (3, 1, 256), (1, 3, 256), (2, 1, 4)])
def test_under_overload_keys_get_work_by_weight_whatever_their_prompts_lengths(workers, weight, streams):
    async def scenario(world):
        script = {"step_seconds": 0.1, "prefill_tokens_per_step": 200, "prefill_token": 0.0005, "can_pin": False}
        await world.start(*(f"generation-{index}" for index in range(workers)), max_streams=streams, **script)
        work = {"short": 0, "long": 0}

        async def keep_asking(caller, tokens, weight):
            while True:
                prompt = world.rng.choices(range(1000, 9000), k=tokens)
                await world.call(prompt, caller, weight=weight, max_tokens=2).succeeds()
                work[caller] += tokens + 2

        askers = [("short", 100, 1)] * 60 + [("long", 1000, weight)] * 20
        tasks = [asyncio.create_task(keep_asking(*each)) for each in askers]
        await asyncio.sleep(20)
        work.update(short=0, long=0)
        await asyncio.sleep(40 / workers)
        for task in tasks:
            task.cancel()
        return work

    work = simulate(scenario)
    assert work["long"] / work["short"] == pytest.approx(weight, rel=0.1)
    assert sum(work.values()) > 0.85 * 2000 * 40, "fairness must not leave the workers idle"


def test_a_newcomer_does_not_wait_for_anothers_flood():
    async def scenario(world):
        await world.start("generation-0", step_seconds=0.1, prefill_tokens_per_step=200, prefill_token=0.0005)
        flood = [world.call(world.rng.choices(range(1000, 9000), k=1000), "flood") for _ in range(40)]
        await asyncio.sleep(1)
        for _ in range(5):
            await world.call(caller="newcomer").succeeds()
        assert sum(call.request.ended.is_set() for call in flood) < 12

    simulate(scenario)
