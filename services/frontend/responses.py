"""Keeps the Responses API's store in Redis and by caller, where vLLM has one dict for the whole process."""

import copy
from http import HTTPStatus
from typing import Any

import msgspec
from openai_harmony import Message
from pydantic_core import to_jsonable_python
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from baton.common.errors import RequestError
from baton.frontend.interface import current_request


class _Stored(msgspec.Struct):
    response: dict[str, Any]
    messages: list[dict[str, Any]]
    version: int = 1


class SharedResponses:
    """Stands in for vLLM's handler, and serves each call with a copy of it that sees only that call's responses."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    async def create_responses(self, request: Any, raw_request: Any) -> Any:
        if request.background:
            return self._handler.create_error_response(
                "background is not supported: send an Idempotency-Key to make a request resumable", param="background"
            )
        handler = await self._handler_with(request.previous_response_id)
        handler.response_store_lock = _SaveOnExit(handler, request.request_id)
        return await handler.create_responses(request, raw_request)

    async def retrieve_responses(self, response_id: str, starting_after: int | None, stream: bool | None) -> Any:
        if stream:
            return self._handler.create_error_response("stream is not supported here", status_code=HTTPStatus(400))
        return await (await self._handler_with(response_id)).retrieve_responses(response_id, None, False)

    async def _handler_with(self, response_id: str | None) -> Any:
        handler, call = copy.copy(self._handler), current_request.get()
        handler.enable_store, handler.response_store, handler.msg_store = True, {}, {}
        try:
            found = await call.load_response(response_id) if response_id else None
        except RequestError as error:
            call.end(error)
            return handler
        if found:
            stored = msgspec.json.decode(found, type=_Stored)
            handler.response_store[response_id] = ResponsesResponse.model_validate(stored.response)
            messages = stored.messages
            handler.msg_store[response_id] = list(map(Message.from_dict, messages)) if handler.use_harmony else messages
        return handler


class _SaveOnExit:
    """vLLM holds this lock while it stores a response, just before the client sees that response."""

    def __init__(self, handler: Any, response_id: str) -> None:
        self._responses, self._messages, self._is_harmony = (
            handler.response_store,
            handler.msg_store,
            handler.use_harmony,
        )
        self._id = response_id

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        if self._id not in self._responses or self._id not in self._messages:
            return
        messages = self._messages[self._id]
        stored = _Stored(
            self._responses[self._id].model_dump(mode="json", by_alias=True),
            [each.to_dict() for each in messages] if self._is_harmony else to_jsonable_python(messages),
        )
        await current_request.get().save_response(self._id, msgspec.json.encode(stored))
