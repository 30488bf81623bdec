"""Calls vLLM's two busiest endpoints without FastAPI, whose routing and tasks cost more than the endpoints do."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator
from http import HTTPStatus

from fastapi import FastAPI, Request
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.serve.exception_handling.handlers.vllm_error import vllm_error_handler
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

# Their decorators watch for a disconnect, which is done here, and count load, which Baton leaves off.
_ENDPOINTS = {
    "/v1/chat/completions": (chat.ChatCompletionRequest, inspect.unwrap(chat.create_chat_completion)),
    "/v1/completions": (completions.CompletionRequest, inspect.unwrap(completions.create_completion)),
}


class DirectEndpoints:
    """Answers as `app` would, and leaves every other route to it."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _ENDPOINTS:
            await self._app(scope, receive, send)
            return
        schema, endpoint = _ENDPOINTS[scope["path"]]
        call = Request({**scope, "app": self._app}, receive)
        try:
            await validate_json_request(call)
            request = schema.model_validate(await call.json())
        except Exception:  # FastAPI meets the same fault, and words the error as `vllm serve` does
            await self._app(scope, _replaying(await call.body(), receive), send)
            return
        async with _until_disconnect(receive):
            try:
                response = await endpoint(request, call)
            except Exception as error:
                response = await vllm_error_handler(call, error)
                await response(scope, receive, send)
                if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
                    raise
                return
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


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
