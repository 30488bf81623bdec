"""Whose cached KV a request can use. Workers find blocks by the salt in its log."""

import asyncio

import pytest

from baton.client import Client
from harness.scripted import MODEL
from tests.fast.test_models import add_embedder
from tests.support.stack import PROMPT, Stack, completion

pytestmark = pytest.mark.thorough

KEYS = """
- {name: a, key: [a, a-rotated]}
- {name: b, key: b}
- {name: c, key: c, share_cache: a}
- {name: d, key: d, share_cache: a}
"""
HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [
    ("/v1/completions", completion(1)),
    ("/v1/completions", completion(1, echo=True)),  # on a thread of its own
    ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, "stream": True}),
    ("/v1/responses", {"input": "Hello", "max_output_tokens": 1}),
    ("/v1/messages", {"model": MODEL, "messages": HELLO, "max_tokens": 1}),
    ("/v1/embeddings", {"input": "Hello"}),
    ("/pooling", {"input": "Hello", "task": "embed"}),
]


class Watched:
    def __init__(self, stack, keyed, keyless):
        self.keyed, self.keyless, self.salts = keyed, keyless, []
        for worker in stack.workers:
            worker.engine.send = self._noting(worker.engine.send)

    def _noting(self, send):
        def note(command):
            if command.HasField("submit"):
                self.salts.append(command.submit.job.log.params.cache_salt)
            send(command)

        return note

    async def salt(self, key, call=CALLS[0], front=None, **fields):
        self.salts.clear()
        reply = await (front or self.keyed).http.post(call[0], json=call[1] | fields, headers={"x-api-key": key})
        assert reply.is_success, reply.text
        (salt,) = self.salts
        return salt


@pytest.fixture(scope="module")
async def watched(redis, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    async with Stack(redis.url) as stack:
        await stack.add_worker("generation")
        await add_embedder(stack)
        yield Watched(stack, await stack.add_router(keys=str(keys), api_key=("e", "f")), await stack.add_router())


async def test_each_caller_has_its_own_cache_unless_teams_name_one(watched):
    salts = {key: await watched.salt(key) for key in ("a", "a-rotated", "b", "c", "d", "e", "f")}
    assert (salts["a"], salts["c"]) == (salts["a-rotated"], salts["d"])
    assert len(set(salts.values()) - {""}) == 5


async def test_it_is_the_same_on_every_route(watched):
    own, narrowed = await watched.salt("a"), await watched.salt("a", cache_salt="user")
    for call in CALLS:
        assert [await watched.salt("a", call), await watched.salt("a", call, cache_salt="user")] == [own, narrowed]
    watched.salts.clear()
    with Client(watched.keyed.grpc_address, api_key="a") as client:
        await asyncio.to_thread(client.complete, PROMPT, max_tokens=1)
        await asyncio.to_thread(client.embed, "Hello")
    assert watched.salts == [own, own]


async def test_a_clients_salt_narrows_its_cache_and_never_leads_to_anothers(watched):
    own, narrowed = await watched.salt("a"), await watched.salt("a", cache_salt="user")
    others = [
        await watched.salt(key, front=front, cache_salt=salt)
        for key, front in (("b", watched.keyed), ("none", watched.keyless))
        for salt in ("user", own, narrowed)
    ]
    assert len({own, narrowed, *others}) == 8
    assert await watched.salt("c", cache_salt="user") == await watched.salt("d", cache_salt="user")


async def test_placeholder_keys_do_not_split_the_cache_of_a_router_without_keys(watched):
    assert {await watched.salt(key, front=watched.keyless) for key in ("", "EMPTY", "a")} == {""}
