"""A router that is behind gets a worker's steps in one message, and sends a client's events with one write."""

import asyncio
from unittest.mock import Mock, patch

import grpc
import pytest

from baton.common.http import _GatheringTransport
from baton.common.rpc import worker_channel
from tests.support.stack import until


@pytest.mark.parametrize(
    ("address", "least", "most"),
    [("127.0.0.1:1", 0, 10_000), ("[::1]:1", 0, 10_000), ("worker.example:1", 50_000, 200_000)],
)
async def test_a_worker_writes_far_ahead_of_its_router_only_over_a_network(address, least, most):
    """Whatever the address, the channel leads to the test's own server."""
    message, written = b"x" * 1000, 0

    async def generate(request, context):
        nonlocal written
        while True:
            yield message
            written += len(message)

    server = grpc.aio.server()
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Worker", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    connect = grpc.aio.insecure_channel
    with patch("grpc.aio.insecure_channel", lambda _, options: connect(f"127.0.0.1:{port}", options)):
        channel = worker_channel(address, None)
    async with channel:
        call = channel.unary_stream("/Worker/Generate")(b"")
        assert await call.read() == message
        await until(lambda: written >= least, 5)
        await asyncio.sleep(0.1)
        assert written < most
        assert [await call.read() for _ in range(200)] == [message] * 200
    await server.stop(None)


async def test_one_turns_writes_go_out_together_and_before_a_close():
    socket = Mock(is_closing=lambda: False)
    transport = _GatheringTransport(socket)
    transport.write(b"a")
    transport.write(b"b")
    await asyncio.sleep(0)
    transport.write(b"c")
    transport.close()
    await asyncio.sleep(0)
    assert [(name, *arguments) for name, arguments, _ in socket.mock_calls] == [
        ("write", b"ab"),
        ("write", b"c"),
        ("close",),
    ]
