"""Limits that span fields, and heavy calls, whose work is done off the event loop."""

import asyncio
import json
import threading
from unittest.mock import patch

import grpc
import pytest

from baton.common.settings import Limits
from baton.frontend.interface import Weight
from baton.router.front.http.limits import parse_body
from baton.v1 import inference_pb2 as pb
from harness.events import parse_events, token_ids
from harness.scripted import MODEL, expected_tokens
from tests.support.stack import PROMPT, completion

pytestmark = pytest.mark.thorough

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "input_image", "image_url": "data:"}
REFUSED = [
    ("--max-sequences", "/v1/completions", {"prompt": ["a"] * 64, "n": 128}),
    ("--max-params-size", "/v1/completions", {"prompt": ["a"] * 256, "allowed_token_ids": list(range(9000))}),
    ("--max-request-tokens", "/v1/completions", {"prompt": [1000] * 20_000, "n": 128}),
    ("--max-logprob-values", "/v1/completions", {"prompt": [1000] * 1000, "n": 32, "echo": True, "logprobs": 20}),
    ("--max-message-values", "/v1/chat/completions", {"messages": HELLO * 40_000}),
    ("--max-message-values", "/v1/completions", {"prompt": "a", "bad_words": ["a"] * 200_000}),
    ("--max-images", "/v1/responses", {"messages": HELLO, "input": [{"content": [IMAGE] * 17}]}),
    ("--max-images", "/v1/responses", {"input": [{"type": "function_call_output", "output": [IMAGE] * 17}]}),
    ("--max-text-size", "/v1/responses", {"input": "word " * 2_000_000}),
    ("--max-text-tokens", "/v1/completions", {"prompt": "a b " * 250_000, "truncate_prompt_tokens": 10}),
    ("--max-text-tokens", "/tokenize", {"prompt": "a b " * 250_000}),
    ("wrong type", "/v1/completions", {"prompt": "a", "structured_outputs": [1]}),
    ("validation error", "/v1/responses", {"input": [{"x": 1}] * 20_000}),
]
BODIES = {
    "/v1/completions": completion(4, prompt=[PROMPT, [2000]], n=2, echo=True, logprobs=2),
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4, "logprobs": True},
    "/v1/messages": {"model": MODEL, "messages": HELLO, "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
}


@pytest.mark.parametrize(("cause", "path", "body"), REFUSED, ids=[each[0] for each in REFUSED])
async def test_a_refusal_names_the_limit(front, cause, path, body):
    reply = await front.http.post(path, json=body)
    assert reply.status_code in (400, 413)
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "weight"),
    [
        ("/v1/completions", {"prompt": "Hello"}, Weight.TINY),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, Weight.TINY),
        ("/v1/completions", {"prompt": "word " * 1000}, Weight.ORDINARY),
        ("/v1/embeddings", {"input": "Hello"}, Weight.ORDINARY),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"n": 10**9}}, Weight.ORDINARY),
        ("/v1/chat/completions", {"messages": [{"content": [{"image_url": {"url": "data:"}}]}]}, Weight.ORDINARY),
        ("/v1/responses", {"messages": HELLO, "input": [{"content": [{"image_url": "data:"}]}]}, Weight.ORDINARY),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template": "{{ 1 }}"}, Weight.HEAVY),
        ("/v1/completions", {"prompt": "Hello", "logprobs": 0}, Weight.HEAVY),
        ("/v1/completions", {"prompt": "word " * 10_000}, Weight.HEAVY),
    ],
)
def test_only_a_short_text_is_rendered_on_the_main_loop(path, body, weight):
    assert parse_body(json.dumps(body).encode(), Limits(), path).weight is weight


async def test_only_the_first_bad_item_of_a_list_is_worked_through(front):
    replies = [await front.http.post("/v1/responses", json={"input": [{"x": 1}] * count}) for count in (1, 500)]
    counts = [reply.json()["error"]["message"].split()[0] for reply in replies]
    assert counts[0] == counts[1] != "1"


async def test_logprobs_are_limited_in_a_whole_reply_and_not_in_a_stream(stack):
    front = await stack.start(max_logprob_values=100)
    body = completion(50, logprobs=4)
    assert "--max-logprob-values" in (await front.http.post("/v1/completions", json=body)).text
    streamed = await front.http.post("/v1/completions", json=body | {"stream": True})
    assert token_ids(parse_events(streamed.text)) == expected_tokens(PROMPT, 50)
    await stack.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_heavy_call_gets_the_reply_of_a_light_one(front, other_key, path, stream):
    """Under one key, the second is a replay with the same ids."""
    body, headers = (
        BODIES[path] | {"stream": stream},
        {"Idempotency-Key": other_key, "content-type": "application/json"},
    )
    with patch("baton.router.front.http.limits._LIGHT_BYTES", 0):
        heavy = await front.http.post(path, content=json.dumps(body), headers=headers)
    with (
        patch("baton.router.front.http.limits._HEAVY_FIELDS", ()),
        patch("baton.router.front.http.limits._LOGPROB_FIELDS", ()),
    ):
        light = await front.http.post(path, content=json.dumps(body), headers=headers)
    assert (heavy.status_code, heavy.text) == (200, light.text)


@pytest.fixture
def other_key(request):
    return request.node.name


async def test_stuck_heavy_calls_stop_no_stream_and_no_light_call(front):
    client, stuck, release = front.router.pool.api._client, threading.Semaphore(0), threading.Event()
    prepare = client.prepare

    def prepare_slowly(prompt, *others):
        if len(prompt["prompt_token_ids"]) == 9000:
            stuck.release()
            assert release.wait(30)
        return prepare(prompt, *others)

    with patch.object(client, "prepare", prepare_slowly):
        async with front.stream(completion(300, prompt=[1000] * 8000)) as (_, events):
            heavy = []
            for _ in range(2):
                heavy.append(
                    asyncio.create_task(front.http.post("/v1/completions", json=completion(prompt=[1000] * 9000)))
                )
                assert await asyncio.to_thread(stuck.acquire, timeout=30)
            assert len(token_ids([event async for event in events])) == 300
        assert (await front.http.post("/v1/completions", json=completion(prompt="Hello"))).status_code == 200
        release.set()
        assert [(await each).status_code for each in heavy] == [200, 200]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pb.CompleteRequest(prompt={"chat": {"messages": [{}] * 200_000}}).SerializeToString(), "--max-message-values"),
        (pb.CompleteRequest(prompt={"token_ids": {"ids": [1] * 2_000_000}}).SerializeToString(), "--max-json-values"),
        (pb.CompleteRequest(prompt={"text": "a"}, model="模" * 5000).SerializeToString(), "模"),
        (b"\x12\xff", "malformed"),
        (b"\x12\x05\x0a", "malformed"),
    ],
    ids=["messages", "ids", "long error", "cut length", "cut field"],
)
async def test_a_grpc_message_is_measured_before_it_is_parsed(front, data, cause):
    async with grpc.aio.insecure_channel(front.grpc_address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await channel.unary_unary("/baton.v1.InferenceService/Complete")(data)
    assert cause in caught.value.details()
