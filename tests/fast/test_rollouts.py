"""A rolling update that changes a model's flags within one cluster, as the chart makes it."""

import pytest

from baton.router.fleet import connections
from harness.scripted import MODEL, Script, expected_tokens
from tests.fast.test_models import SMALL, script_of
from tests.support.stack import PROMPT, completion, until

pytestmark = pytest.mark.thorough


def reshaped() -> Script:
    script = script_of(MODEL, Script().fingerprint.max_model_len)
    script.fingerprint.kv_dtype = "fp8"
    return script


async def add_small(stack, max_model_len, rollout):
    script = script_of(SMALL, max_model_len, flags=(f"--max-model-len={max_model_len}",))
    return await stack.add_worker("generation", script, model=SMALL, rollout=rollout)


async def serving_worker(front, **fields) -> str:
    reply = await front.http.post("/v1/completions", json=completion(**fields))
    assert reply.json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 8), reply.text
    (worker,) = (await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")).json()["generation_workers"]
    return worker


async def test_new_routers_take_over_once_they_have_a_worker_and_find_all_that_was_stored(stack):
    old_worker = await stack.add_worker("generation", rollout="old")
    await add_small(stack, 1024, "unchanged")
    old = await stack.add_router(rollout="old")
    stored = (await old.http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 4})).json()
    resumable = {"json": completion(), "headers": {"Idempotency-Key": "key"}}
    logged = (await old.http.post("/v1/completions", **resumable)).json()

    new = await stack.add_router(wait=False, rollout="new", min_workers=1)
    await until(lambda: any(pool.available_workers for pool in new.router.pools))
    assert "for this --rollout" in (await new.http.get("/health")).json()["reason"]

    await stack.add_worker("generation", reshaped(), rollout="new")
    await until(lambda: not new.router.why_unhealthy())
    assert [await serving_worker(front) for front in (old, new)] == ["generation-0", "generation-2"]
    assert [len(front.router.pool.fleet.workers) for front in (old, new)] == [1, 1]

    old.stop.set()
    old_worker.worker.host.drain()
    await old.life
    assert await serving_worker(new, model=SMALL) == "generation-1"
    assert (await new.http.get(f"/v1/responses/{stored['id']}")).json()["output"] == stored["output"]
    assert (await new.http.post("/v1/completions", **resumable)).json() == logged


async def test_a_worker_must_still_agree_with_those_of_its_own_rollout(stack):
    await stack.add_worker("generation", rollout="same")
    await stack.add_router(rollout="same")
    other = await stack.add_worker("generation", reshaped(), rollout="same")
    await until(other.life.done)
    assert "kv_dtype is 'fp8'" in str(other.life.exception())


async def test_a_further_model_changes_its_flags_under_the_same_routers(stack, monkeypatch):
    monkeypatch.setattr(connections, "_FORGET_SECONDS", 0)
    await stack.add_worker("generation", rollout="first")
    old = await add_small(stack, 1024, "old")
    front = await stack.add_router(rollout="first")
    new = await add_small(stack, 512, "new")
    await until(lambda: any(pool.fleet.refusals for pool in front.router.pools))
    assert await serving_worker(front, model=SMALL) == "generation-1"

    old.worker.host.drain()
    await old.life
    assert await serving_worker(front, model=SMALL) == "generation-2"
    assert not new.life.done()
