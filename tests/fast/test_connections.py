"""Connections that say nothing, streams with nothing to say, and tasks that fail."""

import asyncio

import grpc
import pytest

from baton.common.tracing import Tracer
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.collector import Collector
from tests.support.stack import completion, until


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost:", b"GET /live HTTP/1.1\r\n\r\nGET"])
async def test_a_connection_without_a_whole_head_is_closed(stack, monkeypatch, sent):
    monkeypatch.setattr("baton.common.http.IDLE_SECONDS", 0.3)
    front = await stack.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", front.router.settings.port)
    writer.write(sent)
    await asyncio.wait_for(reader.read(), 20)
    assert reader.at_eof()
    writer.close()


async def test_a_stalled_stream_gets_comments(stack):
    front = await stack.start(sse_keep_alive_interval=0.1, disaggregate="always")
    stack.workers[1].engine.script.frozen = True
    async with front.http.stream("POST", "/v1/completions", json=completion(stream=True)) as reply:
        async for line in reply.aiter_lines():
            if line == ": keep-alive":
                stack.workers[1].engine.script.frozen = False
    assert not stack.workers[1].engine.script.frozen


async def test_a_draining_router_sends_grpc_clients_away_and_finishes_their_streams(stack):
    front = await stack.start()
    async with grpc.aio.insecure_channel(front.grpc_address) as channel:
        request = pb.StreamCompleteRequest(prompt={"text": "Hello"}, sampling={"max_tokens": 600})
        messages = aiter(InferenceServiceStub(channel).StreamComplete(request))
        await anext(messages)
        front.stop.set()
        await until(lambda: channel.get_state() != grpc.ChannelConnectivity.READY)
        assert front.router.requests.live
        assert [message async for message in messages][-1].usage.completion_tokens == 600


async def test_discovery_outlives_an_unexpected_error(stack):
    front = await stack.start()
    live = front.router._members.live

    async def fail_once():
        front.router._members.live = live
        raise KeyError("unexpected")

    front.router._members.live = fail_once
    await until(lambda: front.router._members.live is live)
    await stack.add_worker("generation")
    await until(lambda: len(front.router.pool.fleet.usable) == 3)


def test_tracing_obeys_the_standard_variables(monkeypatch):
    collector = Collector()
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    for disabled in ("true", "false"):
        monkeypatch.setenv("OTEL_SDK_DISABLED", disabled)
        tracer = Tracer("router", collector.address)
        tracer.start("request", "", "id").end("failed")
        tracer.close()
    collector.server.stop(0)
    assert [(service, span.status.code) for service, span in collector.spans] == [("mine", 2)]
