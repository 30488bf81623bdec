"""A model that scales to zero: its router holds requests, and shows an autoscaler that they wait."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.cli.main import parse
from baton.common.settings import AwaitedModel
from harness.scripted import MODEL, expected_pooled, expected_tokens
from tests.fast.test_models import EMBEDDER, SMALL, add_embedder, add_small, names
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough

PATIENCE = 0.2  # --no-worker-seconds


def awaited(*texts):
    return tuple(parse(["router", "--await-model", *texts]).await_model)


async def series(front, name):
    families = text_string_to_metric_families((await front.http.get("/metrics")).text)
    return {
        sample.labels["model"]: sample.value for family in families for sample in family.samples if sample.name == name
    }


async def wait_in_vain(front, model, path, body):
    """Sends a request, and returns it once it has outlasted the router's patience with a model that has no worker."""
    asking = asyncio.create_task(front.http.post(path, json=body | {"model": model}))
    await until(lambda: front.router.queued)
    await asyncio.sleep(0.5 + PATIENCE)
    assert not asking.done()
    assert (await series(front, "baton_model_queued_requests"))[model] == 1
    assert (await series(front, "baton_awaited_model_in_use"))[model] == 1
    return asking


async def test_requests_wait_for_the_first_worker_of_each_model(redis):
    models = awaited(MODEL, f"{SMALL} --served-model-name=small --kv-ram 1GB", EMBEDDER)
    async with Stack(redis.url) as stack:
        front = await stack.add_router(await_model=models, no_worker_seconds=PATIENCE)
        await until(lambda: all(pool.served for pool in front.router.pools), 120)
        assert sorted(await names(front)) == sorted([MODEL, "small", EMBEDDER])
        assert (await front.http.get("/health")).is_success
        assert await series(front, "baton_awaited_model_in_use") == {MODEL: 0, "small": 0, EMBEDDER: 0}

        asking = await wait_in_vain(front, MODEL, "/v1/completions", completion())
        await stack.add_worker("generation")
        assert (await asking).json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 8)

        asking = await wait_in_vain(front, EMBEDDER, "/v1/embeddings", {"input": PROMPT})
        await add_embedder(stack)
        assert (await asking).json()["data"][0]["embedding"] == expected_pooled(PROMPT)

        for _ in range(2):  # from zero to one, and back
            asking = await wait_in_vain(front, "small", "/v1/completions", completion())
            worker = await add_small(stack)
            assert (await asking).json()["choices"][0]["token_ids"] == expected_tokens(PROMPT, 8)
            worker.worker.host.drain()
            await worker.life


async def test_the_wait_ends_after_queue_seconds(redis):
    async with Stack(redis.url) as stack:
        front = await stack.add_router(await_model=awaited(MODEL), queue_seconds=0.2)
        assert (await front.http.post("/v1/completions", json=completion())).status_code == 503


def test_the_flag_takes_what_a_worker_takes(capsys):
    text = """folder --rollout r1 --hf-overrides '{"a": 1, "b": 2}'"""
    assert awaited(text) == (AwaitedModel("folder", "r1", ("--hf-overrides", '{"a": 1, "b": 2}')),)
    with pytest.raises(SystemExit):
        awaited("--dtype half")
    assert "it must begin with the model's name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "path", "body"),
    [(MODEL, "/v1/completions", completion()), (EMBEDDER, "/v1/embeddings", {"input": PROMPT})],
)
async def test_flex_work_asks_for_one_worker_and_is_in_no_queue_of_the_others(redis, model, path, body):
    async with Stack(redis.url) as stack:
        front = await stack.add_router(await_model=awaited(model), no_worker_seconds=PATIENCE, min_workers=0)
        await until(lambda: all(pool.served for pool in front.router.pools), 120)
        asking = asyncio.create_task(front.http.post(path, json=body | {"model": model, "service_tier": "flex"}))
        await until(lambda: any(pool.is_in_use for pool in front.router.pools))
        await asyncio.sleep(0.5 + PATIENCE)
        assert (front.router.queued, (await series(front, "baton_model_queued_requests"))[model]) == (0, 0)
        await (add_embedder(stack) if model == EMBEDDER else stack.add_worker("generation"))
        assert (await asking).json()["service_tier"] == "flex"
