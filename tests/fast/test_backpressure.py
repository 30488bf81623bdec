"""A router that is behind gets a worker's steps in one message, and sends a client's events with one write."""

import asyncio
from unittest.mock import Mock

import grpc

from baton.common.http import _GatheringTransport
from baton.common.rpc import worker_channel


async def test_a_worker_cannot_write_far_ahead_of_its_router():
    message, written = b"x" * 100, 0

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
    async with worker_channel(f"127.0.0.1:{port}", None) as channel:
        call = channel.unary_stream("/Worker/Generate")(b"")
        assert await call.read() == message
        await asyncio.sleep(0.2)
        assert written < 10_000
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
