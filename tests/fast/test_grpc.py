"""The gRPC front, through the typed client."""

import asyncio
import itertools

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.client import Client
from harness.scripted import MODEL, Script, expected_tokens
from tests.support.garbage import garbage_types
from tests.support.stack import PROMPT, completion

CODES = grpc.StatusCode


async def call(front, use, **options):
    def run():
        with Client(front.grpc_address, **options) as client:
            return use(client)

    return await asyncio.to_thread(run)


async def code_of(front, use, **options):
    with pytest.raises(grpc.RpcError) as caught:
        await call(front, use, **options)
    return caught.value.code()


def tokens_of(messages):
    return [token for message in messages for choice in message.choices for token in choice.token_ids]


async def test_unary_and_streamed_replies_agree(front):
    reply = await call(front, lambda client: client.complete(PROMPT, max_tokens=9, n=2))
    assert [list(choice.token_ids) for choice in reply.choices] == [expected_tokens(PROMPT, 9, i) for i in (0, 1)]
    messages = await call(front, lambda client: list(client.stream(PROMPT, max_tokens=9)))
    assert "".join(choice.text for message in messages for choice in message.choices) == reply.choices[0].text
    assert messages[-1].usage.completion_tokens == 9
    assert (await call(front, Client.model_info)).model == MODEL


async def test_a_refused_message_is_freed_at_once(front):
    with garbage_types() as garbage:
        for _ in range(5):  # so that the first are surely over by the end
            await code_of(front, lambda client: client.complete(PROMPT, temperature=float("nan")))
    assert not garbage & {"RequestError", "AbortError"}


async def test_a_prompt_of_128000_tokens_passes(handing_off):
    prompt = [40_000] * 128_000
    reply = await call(handing_off, lambda client: client.complete(prompt, max_tokens=2))
    assert list(reply.choices[0].token_ids) == expected_tokens(prompt, 2)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"model": "unknown"}, CODES.NOT_FOUND),
        ({"temperature": -1}, CODES.INVALID_ARGUMENT),
        ({"temperature": float("nan")}, CODES.INVALID_ARGUMENT),
        ({"top_p": float("inf")}, CODES.INVALID_ARGUMENT),
        ({"kv_transfer_params": {}}, CODES.INVALID_ARGUMENT),
        ({"extra_json": "[]"}, CODES.INVALID_ARGUMENT),
    ],
)
async def test_a_refusal_has_its_status_code(front, options, code):
    assert await code_of(front, lambda client: list(client.stream("Hi", **options))) == code


async def test_a_deadline_or_a_cancel_stops_the_work(front, shared_stack):
    def cancelled(client):
        for _ in client.stream(PROMPT, max_tokens=100_000):
            client.cancel(client.last_request_id)

    late = await code_of(front, lambda client: client.complete(PROMPT, max_tokens=100_000), timeout=0.2)
    assert (late, await code_of(front, cancelled)) == (CODES.DEADLINE_EXCEEDED, CODES.CANCELLED)
    await shared_stack.wait_until_idle()


async def test_keys_the_queues_bound_and_health(stack):
    await stack.add_worker("generation", Script(max_streams=1))
    front = await stack.add_router(api_key=("key",), max_queued=0)
    assert await code_of(front, Client.model_info) == CODES.UNAUTHENTICATED
    async with front.stream(completion(100_000), Authorization="Bearer key") as (_, events):
        await anext(events)
        assert await code_of(front, lambda client: client.complete("Hi"), api_key="key") == CODES.RESOURCE_EXHAUSTED
    async with grpc.aio.insecure_channel(front.grpc_address) as channel:
        async for health in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=5):
            if health.status == health.SERVING:
                break
    assert health.status == health.SERVING


async def test_the_client_resumes_when_its_router_is_replaced(stack):
    front, loop = await stack.start(drain_seconds=0), asyncio.get_running_loop()

    async def replace():
        front.stop.set()
        await front.life
        await stack.add_router(grpc_port=front.router.settings.grpc_port)

    def read(client):
        messages = client.stream(PROMPT, max_tokens=300, idempotency_key="key")
        before = list(itertools.islice(messages, 3))
        asyncio.run_coroutine_threadsafe(replace(), loop).result(30)
        return before + list(messages)

    assert tokens_of(await call(front, read)) == expected_tokens(PROMPT, 300)
    assert sum(each.engine.submitted for each in stack.workers) == 2
