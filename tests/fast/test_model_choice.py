"""Which model a call reaches: by its key, by the names of models and adapters, and while a model loads."""

import asyncio

import pytest

from baton.client import Client
from baton.common.model_names import names_in_flags
from harness.scripted import MODEL, ScriptedEngine
from tests.fast.test_models import EMBEDDER, SMALL, add_embedder, add_small, script_of
from tests.support.stack import PROMPT, Stack, api_layer, completion, until

pytestmark = pytest.mark.thorough

FIRST_FLAGS = ("--enable-lora", "--lora-modules", "small=/taken", "both=/first")
SMALL_FLAGS = (
    *("--served-model-name=small", "--enable-tokenizer-info-endpoint"),
    *("--enable-lora", "--lora-modules", "sql=/sql", "private=/private", "both=/second"),
)
KEYS = """
- {name: small, key: small, models: [small]}
- {name: sql, key: sql, models: [sql]}
- {name: ops, key: ops, admin: true}
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def load(front, name, model=None):
    body = {"lora_name": name, "lora_path": "/path", "model": model, "load_inplace": True}
    return await front.http.post("/v1/load_lora_adapter", json=body, headers=bearer("ops"))


async def reached(front, key="ops", **fields):
    """The model and its adapters, or the status."""
    reply = await front.http.post("/v1/completions", json=completion(**fields), headers=bearer(key))
    if not reply.is_success:
        return reply.status_code
    record = (await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}", headers=bearer(key))).json()
    return record["model"], *record["adapters"]


@pytest.fixture(scope="module")
async def front(redis, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    async with Stack(redis.url) as stack:
        await stack.add_worker("generation")
        await add_embedder(stack)
        await add_small(stack, SMALL_FLAGS)
        yield await stack.add_router(keys=str(keys), vllm_args=FIRST_FLAGS)


@pytest.mark.parametrize(("key", "adapters"), [("small", ["sql", "private", "both"]), ("sql", ["sql"])])
async def test_a_limited_key_can_use_every_route_without_naming_its_model(front, key, adapters):
    async def call(path, body=None):
        reply = await front.http.request("POST" if body else "GET", path, json=body, headers=bearer(key))
        assert reply.is_success, reply.text
        return reply.json()

    assert await reached(front, key) == await reached(front, key, model=key) == ("small", *["sql"] * (key == "sql"))
    assert (await call("/tokenize", {"prompt": "Hello"}))["tokens"] == [15496]
    assert (await call("/detokenize", {"tokens": [15496]}))["prompt"] == "Hello"
    assert "GPT2" in (await call("/tokenizer_info"))["tokenizer_class"]
    assert [each["name"] for each in await call("/lora-adapters")] == adapters
    with Client(front.grpc_address, api_key=key) as client:
        info = await asyncio.to_thread(client.model_info)
        assert (info.model, info.max_model_len, list(info.models)) == (key, 1024, [key])
        assert (await asyncio.to_thread(client.complete, PROMPT)).model == key


async def test_a_limited_key_reaches_nothing_else(front):
    assert [await reached(front, "small", model=name) for name in (MODEL, "both", "other")] == [403, 403, 404]
    assert [await reached(front, "sql", model=name) for name in ("small", "private", "")] == [
        403,
        403,
        ("small", "sql"),
    ]
    assert [await reached(front, "sql", lora=lora) for lora in ([], [{"name": "private"}])] == [400, 400]
    assert (await front.http.post("/v1/embeddings", json={"input": "a"}, headers=bearer("small"))).status_code == 403
    assert (await front.http.get("/tokenizer_info?model=other", headers=bearer("ops"))).status_code == 404


async def test_a_name_in_lora_modules_gives_way_to_a_model_and_to_an_earlier_models_adapter(front):
    assert [await reached(front, model=name) for name in ("small", "both")] == [("small",), (MODEL, "both")]
    cards = (await front.http.get("/v1/models", headers=bearer("ops"))).json()["data"]
    parents = {card["id"]: card["parent"] for card in cards}
    assert (parents["small"], parents["both"]) == (None, MODEL)


@pytest.mark.parametrize(("name", "model"), [("small", None), (EMBEDDER, None), ("sql", None), (MODEL, "small")])
async def test_an_adapter_cannot_be_loaded_under_anothers_name(front, name, model):
    reply = await load(front, name, model)
    assert (reply.status_code, "is taken by" in reply.text) == (400, True)


async def test_a_router_without_redis_loads_adapters_under_free_names():
    async with Stack(None) as stack:
        port = (await stack.add_worker("generation")).worker.settings.port
        front = await stack.add_router(vllm_args=("--enable-lora",), workers=(f"127.0.0.1:{port}",))
        assert [(await load(front, name)).status_code for name in ("sql", MODEL)] == [200, 400]


async def test_a_loading_model_has_its_names_and_other_names_are_unknown(stack, monkeypatch):
    await stack.add_worker("generation")
    front = await stack.add_router(vllm_args=("--enable-lora",))
    assert [(await load(front, name)).status_code for name in ("small", "sql")] == [200, 200]
    loaded, start = asyncio.Event(), ScriptedEngine.start

    async def start_late(engine):
        await loaded.wait()
        await start(engine)

    monkeypatch.setattr(ScriptedEngine, "start", start_late)
    script = script_of(SMALL, 1024, flags=SMALL_FLAGS)
    joining = asyncio.create_task(stack.add_worker("generation", script, model=SMALL, vllm_args=SMALL_FLAGS))
    await until(lambda: len(front.router.pools.offered) == 2)
    assert [await reached(front, model=name) for name in ("small", "private", "other", None)] == [
        503,
        503,
        404,
        (MODEL,),
    ]
    assert (await front.http.post("/v1/embeddings", json={"model": "other", "input": "a"})).status_code == 404
    assert [(await load(front, name)).status_code for name in ("small", "private")] == [400, 400]
    assert [(await front.http.get(f"/v1/models/{name}")).status_code for name in ("small", "other")] == [503, 404]
    loaded.set()
    await joining
    await until(lambda: front.router.pools.offered[1].available_workers)
    assert [await reached(front, model=name) for name in ("small", "sql")] == [("small",), (MODEL, "sql")]


@pytest.mark.parametrize("step", [1, -1])
async def test_the_default_model_is_the_same_whichever_worker_joined_first(stack, step, monkeypatch):
    other = "other/model"

    def load_api(model, flags):
        return api_layer(SMALL, (f"--served-model-name={'other' if model == other else 'small'}",))

    front = await stack.add_router(wait=False, is_model_implied=True)
    monkeypatch.setattr(front.router.pools, "_load_api", load_api)
    for count, model in enumerate([SMALL, other][::step], 1):
        await stack.add_worker("generation", script_of(SMALL, 1024), model=model)
        await until(lambda count=count: sum(pool.available_workers for pool in front.router.pools) == count)
    assert await reached(front) == ("small",)


@pytest.mark.parametrize(
    ("flags", "model", "adapters"),
    [
        (["--dtype", "half"], ["a/b"], []),
        (["--served_model_name", "c", "d", "--seed=1"], ["c", "d"], []),
        (["--served-model-name=c", "--lora-modules", "e=/f=g", '{"name": "h", "path": "/i"}', "{"], ["c"], ["e", "h"]),
    ],
)
def test_names_are_read_from_flags_without_vllm(flags, model, adapters):
    assert names_in_flags("a/b", flags) == (model, adapters)
