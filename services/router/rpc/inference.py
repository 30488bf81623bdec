"""InferenceService. Each call becomes an in-process call to the HTTP front."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, NoReturn

import grpc
import msgspec
from starlette.types import ASGIApp, Message

from baton.common.errors import RequestError
from baton.common.tasks import Tasks
from baton.router.rpc.translate import from_http, to_http
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceServicer

Context = grpc.aio.ServicerContext[Any, Any]

_HEADERS = ("authorization", "x-api-key", "idempotency-key", "last-event-id", "traceparent")
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ABORTED,
    410: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.FAILED_PRECONDITION,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class InferenceService(InferenceServiceServicer):
    name = "baton.v1.InferenceService"

    def __init__(self, gateway: ASGIApp, tasks: Tasks) -> None:
        self._gateway = gateway
        self._tasks = tasks

    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        path, body = await _translated(request, context, stream=False)
        return pb.CompleteResponse(**from_http(await self._unary("POST", path, body, context)))

    async def StreamComplete(
        self, request: pb.StreamCompleteRequest, context: Context
    ) -> AsyncIterator[pb.StreamCompleteResponse]:
        path, body = await _translated(request, context, stream=True)
        async with contextlib.aclosing(self._call("POST", path, body, context)) as chunks:
            async for chunk in chunks:
                lines = dict(line.partition(b": ")[::2] for line in chunk.partition(b"\n\n")[0].split(b"\n"))
                if lines.get(b"data", b"[DONE]") == b"[DONE]":
                    continue
                event = msgspec.json.decode(lines[b"data"])
                if "error" in event:
                    await _abort(context, event["error"]["code"], event["error"]["message"])
                yield pb.StreamCompleteResponse(event_id=lines.get(b"id", b"").decode(), **from_http(event))

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        await self._unary("POST", f"/v1/requests/{request.request_id}/cancel", None, context)
        return pb.CancelResponse()

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        models = (await self._unary("GET", "/v1/models", None, context))["data"]
        adapters = [model["id"] for model in models if model["parent"]]
        return pb.GetModelInfoResponse(
            model=models[0]["id"], max_model_len=models[0]["max_model_len"], adapters=adapters
        )

    async def _unary(self, method: str, path: str, body: Any, context: Context) -> Any:
        return msgspec.json.decode(b"".join([chunk async for chunk in self._call(method, path, body, context)]))

    async def _call(self, method: str, path: str, body: Any, context: Context) -> AsyncGenerator[bytes, None]:
        """The chunks of a successful reply. Ending early, by a cancel or a deadline too, is a disconnect."""
        metadata = [(name, value) for name, value in context.invocation_metadata() or () if name in _HEADERS]
        headers = [(name.encode(), str(value).encode()) for name, value in metadata]
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [*headers, (b"content-type", b"application/json")],
        }
        pipe = _Pipe(msgspec.json.encode(body) if body else b"")
        self._tasks.spawn(pipe.run(self._gateway, scope))
        try:
            start = await pipe.take()
            await context.send_initial_metadata([("x-request-id", dict(start["headers"])[b"x-request-id"].decode())])
            while True:
                message = await pipe.take()
                if start["status"] >= 400:
                    await _abort(context, start["status"], msgspec.json.decode(message["body"])["error"]["message"])
                yield message.get("body", b"")
                if not message.get("more_body"):
                    return
        finally:
            pipe.close()


class _Pipe:
    """The client's side of one ASGI call. It holds one message, so a slow gRPC reader slows only its own reply."""

    def __init__(self, body: bytes) -> None:
        self._body: bytes | None = body
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue(1)
        self._closed = asyncio.Event()

    async def run(self, app: ASGIApp, scope: dict[str, Any]) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            await self._send(None)
            raise

    async def take(self) -> Message:
        if message := await self._messages.get():
            return message
        raise RuntimeError("the router failed; its log has the cause")

    def close(self) -> None:
        self._closed.set()
        if self._messages.full():
            self._messages.get_nowait()

    async def _receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message | None) -> None:
        if not self._closed.is_set():
            await self._messages.put(message)


async def _translated(
    request: pb.CompleteRequest | pb.StreamCompleteRequest, context: Context, *, stream: bool
) -> tuple[str, dict[str, Any]]:
    try:
        return to_http(request, stream=stream)
    except RequestError as error:
        await _abort(context, error.status, str(error))


async def _abort(context: Context, status: int, message: str) -> NoReturn:
    await context.abort(_CODES.get(status, grpc.StatusCode.INTERNAL), message[:2000])  # trailers hold 8 KiB
