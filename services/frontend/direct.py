"""Calls vLLM's endpoints without FastAPI, whose routing costs more than they do, and whose checks have no bound."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.pooling.classify import api_router as classify
from vllm.entrypoints.pooling.embed import api_router as embed
from vllm.entrypoints.pooling.pooling import api_router as pooling
from vllm.entrypoints.pooling.scoring import api_router as score
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from baton.common.http import WRITE_NOW
from baton.frontend.heavy_calls import HeavyCall, first_free_loop, in_background
from baton.frontend.interface import BODY, SCORING_PATHS, Body, Weight, current_request, current_weight
from baton.frontend.shortcut import Shortcut, current_shortcut
from baton.frontend.validation import validator

GENERATING_MODULES = (chat, completions, responses, messages)
ROUTE_MODULES = (*GENERATING_MODULES, embed, score, classify, pooling, models, tokenize)

ENDPOINTS = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_responses,
    "/v1/messages": messages.create_messages,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokenize.tokenize,
    "/detokenize": tokenize.detokenize,
}
_POOLING_ENDPOINTS = {
    "/v1/embeddings": embed.create_embedding,
    "/v2/embed": embed.create_cohere_embedding,
    "/pooling": pooling.create_pooling,
    "/classify": classify.create_classify,
    **{path: score.do_rerank if "rerank" in path else score.create_score for path in SCORING_PATHS},
}


class DirectEndpoints:
    """Answers as `app` would, and leaves every other route to it."""

    def __init__(self, app: FastAPI, check_texts: Callable[[Any], Awaitable[None]]) -> None:
        self._app = app
        self._check_texts = check_texts
        # A parser, or a log of outputs, must see every delta.
        chats = getattr(app.state, "openai_serving_chat", None)
        is_chat_plain = bool(chats and not (chats.parser_cls or chats.enable_log_outputs))
        self._plain_paths = {"/v1/completions", *["/v1/chat/completions"] * is_chat_plain}
        endpoints = ENDPOINTS if chats else ENDPOINTS | _POOLING_ENDPOINTS
        # Their decorators watch for a disconnect and count load. The router does both.
        bare = {path: inspect.unwrap(endpoint) for path, endpoint in endpoints.items()}
        self._endpoints = {path: (validator(each.__annotations__["request"]), each) for path, each in bare.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._endpoints:
            await in_background(self._app)(scope, receive, send)
            return
        body: Body = scope.pop(BODY)
        call = Request({**scope, "app": self._app}, receive)
        fields = body.fields if (await receive())["body"] else None
        write_now = scope.get(WRITE_NOW) if scope["path"] in self._plain_paths else None
        shortcut = Shortcut(write_now) if write_now else None
        current_shortcut.set(shortcut)
        current_weight.set(body.weight)
        heavy = HeavyCall(current_request.get(), await first_free_loop()) if body.weight is Weight.HEAVY else None
        respond = functools.partial(self._respond, call, fields)
        response, fault = await (heavy.run(respond) if heavy else respond())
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

    async def _respond(self, call: Request, fields: dict[str, Any] | None) -> tuple[Response, Exception | None]:
        """Returns the response and, for a 500, the error that caused it."""
        validate, endpoint = self._endpoints[call.scope["path"]]
        try:
            await validate_json_request(call)
            request = validate(fields)
            if call.scope["path"] in _POOLING_ENDPOINTS:
                await self._check_texts(fields)
            return await endpoint(request, call), None
        except Exception as error:
            handlers: Any = self._app.exception_handlers
            response = await next(handlers[kind] for kind in type(error).__mro__ if kind in handlers)(call, error)
            return response, error if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR else None
