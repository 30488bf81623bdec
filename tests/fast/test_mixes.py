"""A request's `lora` list, and the default scales."""

import asyncio
import json

import pytest

from baton.router.pool.adapters import _ids
from baton.state.adapters import AdapterChange
from tests.support.stack import Stack, completion, until

pytestmark = pytest.mark.thorough

RANKS = {"a": 8, "b": 4, "c": 8}


@pytest.fixture(scope="module")
async def adapted(redis, tmp_path_factory):
    modules = []
    for name, rank in RANKS.items():
        folder = tmp_path_factory.mktemp(name)
        (folder / "adapter_config.json").write_text(json.dumps({"r": rank}))
        modules.append(f"{name}={folder}")
    flags = ("--enable-lora", "--lora-modules", *modules)
    async with Stack(redis.url) as stack:
        worker = await stack.add_worker("generation")
        yield await stack.add_router(vllm_args=flags), await stack.add_router(vllm_args=flags), worker.engine


async def adapter_of(front, engine, **fields):
    """What the engine is given."""
    await until(lambda: not engine.jobs)
    async with front.stream(completion(10**5, **fields)) as (reply, _):
        assert reply.status_code == 200
        await until(lambda: engine.jobs)
        (job,) = engine.jobs.values()
        return job.submit.job.log.adapter


async def test_equal_mixes_are_one_adapter_and_different_ones_are_not(adapted):
    front, _, engine = adapted

    async def name(*entries, **fields):
        return (await adapter_of(front, engine, **fields or {"lora": list(entries)})).engine_name

    mix = await name({"name": "a", "scale": 0.5}, {"name": "b", "scale": -1})
    assert mix == await name({"id": 1, "scale": -1.0}, {"id": 0, "scale": 0.5}, {"id": 2, "scale": 0})
    assert mix != await name({"name": "a", "scale": -1}, {"name": "b", "scale": 0.5})
    assert await name({"name": "a"}) == await name(model="a") != await name({"name": "a", "scale": 2})
    assert await name() == await name({"name": "a", "scale": 0}) == ""


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora": [{"name": "d"}]}, "no adapter is named 'd'"),
        ({"lora": [{"id": 3}]}, "no adapter has the id 3"),
        ({"lora": [{"name": "a"}, {"id": 0, "scale": 0}]}, "'a' is repeated"),
        ({"lora": [{"name": "a", "id": 1}]}, "is named 'b'"),
        ({"lora": [{"scale": 1}]}, "needs a name or an id"),
        ({"lora": [{"name": "a", "scale": 1e30}]}, "scale"),
        ({"lora": "a"}, "takes a list"),
        ({"lora": [{"name": name} for name in RANKS]}, "ranks sum to 20, and --max-lora-rank is 16"),
        ({"lora": [], "model": "a"}, "must name the base model"),
    ],
)
async def test_a_bad_list_is_refused_by_its_cause(adapted, fields, cause):
    reply = await adapted[0].http.post("/v1/completions", json=completion(stream=True, **fields))
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


async def test_default_scales_reach_every_router_and_a_list_replaces_them(adapted):
    front, other, engine = adapted
    assert (await front.http.post("/lora-adapters", json=[{"name": name} for name in RANKS])).status_code == 400
    (await front.http.post("/lora-adapters", json=[{"id": 1, "scale": 0.25}])).raise_for_status()
    await until(lambda: other.router.pool.served.adapters.default_scales)
    listed = (await other.http.get("/lora-adapters")).json()
    assert [(each["id"], each["name"], each["scale"]) for each in listed] == [(0, "a", 0), (1, "b", 0.25), (2, "c", 0)]
    assert [part.scale for part in (await adapter_of(other, engine)).parts] == [0.25]
    assert [part.scale for part in (await adapter_of(other, engine, lora=[{"id": 0, "scale": 3}])).parts] == [3]
    assert not (await adapter_of(other, engine, lora=[])).engine_name
    await asyncio.gather(*(each.http.post("/lora-adapters", json=[]) for each in (front, other)))


async def test_a_list_needs_lora_to_be_on(front):
    assert "--enable-lora" in (await front.http.post("/v1/completions", json=completion(lora=[{"id": 0}]))).text


def test_routers_agree_on_ids_that_two_gave_out_or_that_none_did():
    changes = [AdapterChange("old", "/", 1), AdapterChange("y", "/", 9, id=1), AdapterChange("x", None, 8, id=1)]
    assert _ids(changes) == _ids(changes[::-1]) == {"old": 0, "x": 1, "y": 2}
