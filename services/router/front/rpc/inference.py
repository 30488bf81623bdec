"""InferenceService. Each call becomes an in-process call to the HTTP front."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc
import msgspec
from google.protobuf.message import DecodeError
from starlette.types import ASGIApp, Message

from baton.common.errors import RequestError
from baton.common.rpc import Check, Metadata, status_text
from baton.common.settings import Limits
from baton.common.tasks import Tasks
from baton.router.front.http.auth import Keys
from baton.router.front.rpc.translate import AnyRequest, embed_response, from_http, rerank_response, to_http
from baton.router.front.rpc.wire import check_counts
from baton.v1 import inference_pb2 as pb

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]

# Other metadata passes as headers, for keys, resuming and middleware.
_NOT_HEADERS = ("accept-encoding", "content-length", "content-type", "origin")
_METADATA = (b"x-request-id", b"x-ratelimit-", b"retry-after", b"x-should-retry")
_INLINE_BYTES = 32 << 10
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


def key_check(keys: Keys) -> Check:
    def check(metadata: Metadata) -> str | None:
        try:
            keys.identify(dict(_headers(metadata)))
        except RequestError as error:
            return str(error)
        return None

    return check


def _headers(metadata: Iterable[tuple[str, str | bytes]]) -> list[tuple[bytes, bytes]]:
    passed = ((name, value) for name, value in metadata if name not in _NOT_HEADERS)
    return [(name.encode(), value.encode()) for name, value in passed if isinstance(value, str)]


class InferenceService:
    name = "baton.v1.InferenceService"

    def __init__(self, gateway: ASGIApp, tasks: Tasks, limits: Limits) -> None:
        self._gateway = gateway
        self._tasks = tasks
        self._limits = limits

    def add_to(self, server: grpc.aio.Server) -> None:
        """Prompts arrive as bytes, to be measured before they are parsed."""
        streaming = grpc.unary_stream_rpc_method_handler
        methods: dict[str, Any] = {
            "Complete": _unary_handler(self.Complete),
            "StreamComplete": streaming(self.StreamComplete, None, pb.StreamCompleteResponse.SerializeToString),
            "Cancel": _unary_handler(self.Cancel, pb.CancelRequest.FromString, pb.CancelResponse.SerializeToString),
            "GetModelInfo": _unary_handler(
                self.GetModelInfo, pb.GetModelInfoRequest.FromString, pb.GetModelInfoResponse.SerializeToString
            ),
            "Embed": _unary_handler(self.Embed),
            "Rerank": _unary_handler(self.Rerank),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, methods)])

    async def Complete(self, request: bytes, context: Context) -> bytes:
        path, body = await self._translated(request, pb.CompleteRequest)
        return await _aside_if_large(_complete_response, await self._unary("POST", path, body, context))

    async def StreamComplete(self, request: bytes, context: Context) -> AsyncIterator[pb.StreamCompleteResponse]:
        with _errors_as_status(context):
            path, body = await self._translated(request, pb.StreamCompleteRequest)
            async with contextlib.aclosing(self._call("POST", path, body, context)) as chunks:
                async for chunk in chunks:
                    lines = dict(line.partition(b": ")[::2] for line in chunk.partition(b"\n\n")[0].split(b"\n"))
                    if lines.get(b"data", b"[DONE]") == b"[DONE]":
                        continue
                    response = await _aside_if_large(_stream_response, lines[b"data"])
                    response.event_id = lines.get(b"id", b"").decode()
                    yield response

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        await self._unary("POST", f"/v1/requests/{request.request_id}/cancel", b"", context)
        return pb.CancelResponse()

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        cards = msgspec.json.decode(await self._unary("GET", "/v1/models", b"", context))["data"]
        shown = {card["id"] for card in cards}  # a key may have an adapter without its model
        models = {card["id"]: card for card in cards if card["parent"] not in shown}
        if not (model := models.get(request.model or next(iter(models), ""))):
            raise RequestError(404, f"The model `{request.model}` does not exist.")
        names = [name for name, card in models.items() if card["root"] == model["root"]]
        adapters = [card["id"] for card in cards if card["parent"] in names]
        return pb.GetModelInfoResponse(
            model=model["id"], max_model_len=model["max_model_len"], adapters=adapters, models=models
        )

    async def Embed(self, request: bytes, context: Context) -> bytes:
        path, body = await self._translated(request, pb.EmbedRequest)
        return await _aside_if_large(embed_response, await self._unary("POST", path, body, context))

    async def Rerank(self, request: bytes, context: Context) -> bytes:
        path, body = await self._translated(request, pb.RerankRequest)
        return await _aside_if_large(rerank_response, await self._unary("POST", path, body, context))

    async def _translated(self, data: bytes, kind: type[AnyRequest]) -> tuple[str, bytes]:
        def translate(data: bytes) -> tuple[str, bytes]:
            check_counts(data, kind.DESCRIPTOR, self._limits)
            path, fields = to_http(kind.FromString(data), self._limits)
            return path, msgspec.json.encode(fields)

        try:
            return await _aside_if_large(translate, data)
        except DecodeError:
            raise RequestError(400, "the message is malformed") from None

    async def _unary(self, method: str, path: str, body: bytes, context: Context) -> bytes:
        return b"".join([chunk async for chunk in self._call(method, path, body, context)])

    async def _call(self, method: str, path: str, body: bytes, context: Context) -> AsyncGenerator[bytes, None]:
        """Yields the chunks of a successful reply. The HTTP front sees a cancel or a deadline as a disconnect."""
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [*_headers(context.invocation_metadata() or ()), (b"content-type", b"application/json")],
        }
        pipe = _Pipe(body)
        self._tasks.spawn(pipe.run(self._gateway, scope))
        try:
            start = await pipe.take()
            passed = [(name.decode(), value.decode()) for name, value in start["headers"] if name.startswith(_METADATA)]
            await context.send_initial_metadata(passed)
            while True:
                message = await pipe.take()
                if start["status"] >= 400:
                    # gRPC's clients try UNAVAILABLE again.
                    is_final = start["status"] == 503 and ("x-should-retry", "false") in passed
                    raise RequestError(422 if is_final else start["status"], _error_text(message.get("body", b"")))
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


async def _aside_if_large(work: Callable[[bytes], T], data: bytes) -> T:
    return await asyncio.to_thread(work, data) if len(data) > _INLINE_BYTES else work(data)


def _complete_response(reply: bytes) -> bytes:
    return pb.CompleteResponse(**from_http(msgspec.json.decode(reply))).SerializeToString()


def _stream_response(data: bytes) -> pb.StreamCompleteResponse:
    event = msgspec.json.decode(data)
    if "error" in event:
        raise RequestError(event["error"]["code"], event["error"]["message"])
    return pb.StreamCompleteResponse(**from_http(event))


def _error_text(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):  # a middleware's own
        return body.decode(errors="replace")


def _unary_handler(method: Callable[[Any, Context], Awaitable[Any]], *codecs: Any) -> Any:
    async def handle(request: Any, context: Context) -> Any:
        with _errors_as_status(context):
            return await method(request, context)

    return grpc.unary_unary_rpc_method_handler(handle, *codecs)


@contextlib.contextmanager
def _errors_as_status(context: Context) -> Iterator[None]:
    """`context.abort` would keep its exception in a cycle, and the whole request with it until garbage is collected."""
    try:
        yield
    except RequestError as error:
        context.set_code(_CODES.get(error.status, grpc.StatusCode.INTERNAL))
        context.set_details(status_text(str(error)))
