"""An event loop on virtual time, and gRPC's calls in memory: a whole cluster's faults in milliseconds, repeatably."""

import asyncio
import selectors
from collections.abc import Callable

import grpc

LATENCY_SECONDS = 0.0003


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it. `on_turn` runs before each turn of the loop."""

    def __init__(self) -> None:
        self.now = 1000.0
        self.on_turn: Callable[[], None] = lambda: None
        super().__init__(_Jumping(self))

    def time(self) -> float:
        return self.now


class _Jumping(selectors.SelectSelector):
    def __init__(self, loop: VirtualLoop) -> None:
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer will wake one"
        self._loop.now += timeout
        self._loop.on_turn()
        return []


def _error(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Endpoint:
    """A server. It may be frozen, and its connections may be cut."""

    def __init__(self, *servicers) -> None:
        self.servicers = servicers
        self.calls: set[_Call] = set()
        self.thawed = asyncio.Event()
        self.thawed.set()

    def cut(self) -> None:
        for call in list(self.calls):
            call.end(_error(grpc.StatusCode.UNAVAILABLE, "the connection was cut"))


class Channel:
    """What the generated stubs need of `grpc.aio.Channel`."""

    def __init__(self, network: dict[str, Endpoint], address: str) -> None:
        self._network, self._address = network, address

    def unary_unary(self, method, **_):
        return lambda request, timeout=None, metadata=None: _Call(
            self._network.get(self._address), method.rpartition("/")[2], request, timeout
        )

    unary_stream = stream_stream = unary_unary

    def get_state(self, try_to_connect):
        pass

    async def close(self):
        pass


def _copied(message):
    return type(message).FromString(message.SerializeToString())


class _Call:
    """Both ends of one call. Messages take time, so a cancel or a cut can cross one on its way."""

    def __init__(self, endpoint: Endpoint | None, method: str, request, timeout: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._endpoint, self._replies, self._is_over = endpoint, asyncio.Queue(), False
        self._serving = self._loop.create_task(self._serve(method, request))
        self._deadline = timeout and self._loop.call_later(
            timeout, self.end, _error(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
        )
        if endpoint:
            endpoint.calls.add(self)
        else:
            self.end(_error(grpc.StatusCode.UNAVAILABLE, "nobody listens"))

    def __await__(self):
        return self.__anext__().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            reply = await self._replies.get()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def cancel(self) -> None:
        self.end(asyncio.CancelledError())

    def end(self, error: BaseException) -> None:
        if not self._is_over:
            self._is_over = True
            self._replies.put_nowait(error)
            self._loop.call_later(LATENCY_SECONDS, self._serving.cancel)
            if self._deadline:
                self._deadline.cancel()
            if self._endpoint:
                self._endpoint.calls.discard(self)

    async def abort(self, code, details):
        raise _error(code, details)

    async def _travel(self) -> None:
        await asyncio.sleep(LATENCY_SECONDS)
        await self._endpoint.thawed.wait()

    async def _arriving(self, requests):
        async for request in requests:
            request = _copied(request)
            await self._travel()
            yield request

    async def _serve(self, method: str, request) -> None:
        if not self._endpoint:
            return
        await self._travel()
        handler = next(getattr(each, method) for each in self._endpoint.servicers if hasattr(each, method))
        result = handler(self._arriving(request) if hasattr(request, "__aiter__") else _copied(request), self)
        try:
            if hasattr(result, "__aiter__"):
                async for reply in result:
                    await self._send(reply)
            else:
                await self._send(await result)
            self.end(StopAsyncIteration())
        except grpc.aio.AioRpcError as error:
            self.end(error)
        finally:
            if hasattr(result, "aclose"):
                await result.aclose()

    async def _send(self, reply) -> None:
        reply = _copied(reply)
        await self._travel()
        if not self._is_over:
            self._replies.put_nowait(reply)
