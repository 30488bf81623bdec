"""Calls vLLM's endpoints without FastAPI, whose routing costs more than they do, and whose checks have no bound."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from baton.common.http import WRITE_NOW
from baton.frontend.interface import BODY, Body
from baton.frontend.lanes import Lanes
from baton.frontend.shortcut import Shortcut, current_shortcut
from baton.frontend.validation import validator

ENDPOINTS = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_responses,
    "/v1/messages": messages.create_messages,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokenize.tokenize,
    "/detokenize": tokenize.detokenize,
}


class _QuickJSONResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)  # `json` takes ten times as long, and no other thread runs meanwhile


class DirectEndpoints:
    """Answers as `app` would, and leaves every other route to it."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._lanes = Lanes()
        # A parser, or a log of outputs, must see every delta.
        chats = app.state.openai_serving_chat
        is_chat_plain = not (chats.parser_cls or chats.enable_log_outputs)
        self._plain_paths = {"/v1/completions", *["/v1/chat/completions"] * is_chat_plain}
        for module in (chat, completions, responses, messages, tokenize):
            module.JSONResponse = _QuickJSONResponse
        # Their decorators watch for a disconnect, which is done here, and count load, which Baton leaves off.
        bare = {path: inspect.unwrap(endpoint) for path, endpoint in ENDPOINTS.items()}
        self._endpoints = {path: (validator(each.__annotations__["request"]), each) for path, each in bare.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in ENDPOINTS:
            await (self._on_a_lane if scope["path"].startswith("/v1/responses/") else self._app)(scope, receive, send)
            return
        body: Body = scope.pop(BODY)
        call = Request({**scope, "app": self._app}, receive)
        fields = body.fields if (await receive())["body"] else None
        write_now = scope.get(WRITE_NOW) if scope["path"] in self._plain_paths else None
        shortcut = Shortcut(write_now) if write_now else None
        current_shortcut.set(shortcut)
        async with _until_disconnect(receive):
            heavy = await self._lanes.take() if body.is_heavy else None
            response, fault = await (
                heavy.run(lambda: self._respond(call, fields)) if heavy else self._respond(call, fields)
            )
            if isinstance(response, StreamingResponse):
                if heavy:
                    response.body_iterator = heavy.stream(aiter(response.body_iterator))
                if shortcut:
                    response.body_iterator = shortcut.follow_events(aiter(response.body_iterator))
                await response.stream_response(send)
            else:
                await response(scope, receive, send)
            if fault:
                raise fault

    async def _on_a_lane(self, scope: Scope, receive: Receive, send: Send) -> None:
        """For a route that reads no body and does not stream, but whose reply may be large."""
        reply: asyncio.Queue[Message] = asyncio.Queue()
        await (await self._lanes.take()).run(lambda: self._app(scope, receive, reply.put))
        while not reply.empty():
            await send(reply.get_nowait())

    async def _respond(self, call: Request, fields: dict[str, Any] | None) -> tuple[Response, Exception | None]:
        """Also gives the error behind a 500."""
        validate, endpoint = self._endpoints[call.scope["path"]]
        try:
            await validate_json_request(call)
            return await endpoint(validate(fields), call), None
        except Exception as error:
            handlers: Any = self._app.exception_handlers
            response = await next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)(call, error)
            return response, error if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR else None


@contextlib.asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block at a disconnect, and goes on after it. Once the body is read, nothing else is received."""

    async def watch() -> None:
        await receive()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
