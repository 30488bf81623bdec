"""Keeps the Responses API's store in Redis and by caller, where vLLM has one dict for the whole process."""

import contextlib
from typing import Any

import msgspec
from openai_harmony import Message
from pydantic_core import to_jsonable_python
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.utils import construct_chat_messages_with_tool_call

from baton.common.errors import RequestError
from baton.frontend import input_items, stored_response
from baton.frontend.input_items import Item
from baton.frontend.interface import current_request
from baton.frontend.patches import with_own_response_store
from baton.frontend.stored_response import StoredResponse, are_harmony

_TOOL_CALLS = ("function_call", "custom_tool_call")


class SharedResponses:
    """Stands in for vLLM's handler, and serves each call with a copy of it that sees only that call's responses."""

    def __init__(self, handler: Any) -> None:
        self._handler = with_own_response_store(handler, contextlib.nullcontext())  # so that it is checked at the start

    async def create_responses(self, request: Any, raw_request: Any) -> Any:
        if request.background:
            return self._handler.create_error_response(
                "background is not supported: send an Idempotency-Key to make a request resumable", param="background"
            )
        call, saver = current_request.get(), _Saver(request.request_id)
        handler = with_own_response_store(self._handler, saver)
        if isinstance(own_input := request.input, str):
            own_input = [{"role": "user", "content": own_input}]
        try:
            if request.store is not False:
                request.store = call.will_store(is_asked="store" in request.model_fields_set and bool(request.store))
            found = await call.load_response(request.previous_response_id) if request.previous_response_id else None
            earlier = _continue(handler, request, own_input, StoredResponse.decode(found)) if found else []
        except RequestError as error:
            call.end(error)
            return handler.create_error_response(str(error))
        saver.watch(handler, earlier, own_input)
        return await handler.create_responses(request, raw_request)


def _continue(handler: Any, request: Any, own_input: list[Any], stored: StoredResponse) -> list[Item]:
    """Gives the handler the chain so far, and returns its items."""
    previous = ResponsesResponse.model_validate(msgspec.json.decode(stored.response))
    messages = msgspec.json.decode(stored.messages)
    repeated = {item.call_id for item in own_input if getattr(item, "type", None) in _TOOL_CALLS}
    output = [item for item in previous.output if item.type not in _TOOL_CALLS or item.call_id not in repeated]
    items = [*stored.input_items(), *to_jsonable_python(output, exclude_none=True)]
    if are_harmony(messages) != handler.use_harmony:  # another kind of model made it
        request.input = [*ResponsesRequest.model_validate({"input": items}).input, *own_input]
        messages, previous.output = None, []
    elif handler.use_harmony:
        messages = list(map(Message.from_dict, messages))
    else:  # vLLM would add only the text of the output
        messages, previous.output = messages + _as_chat(output), []
    handler.response_store[previous.id], handler.msg_store[previous.id] = previous, messages
    return items


def _as_chat(output: list[Any]) -> list[Item]:
    """Reasoning is kept while its turn goes on, which is when it has led to a call."""
    has_calls = any(item.type in _TOOL_CALLS for item in output)
    kinds = (*_TOOL_CALLS, "reasoning") if has_calls else ()
    kept = [item for item in output if item.type in kinds or (item.type == "message" and item.content)]
    return list(construct_chat_messages_with_tool_call(kept))


class _Saver:
    """Stands in for the lock that vLLM holds while it stores a response, just before the client sees that response."""

    def __init__(self, response_id: str) -> None:
        self._id = response_id

    def watch(self, handler: Any, earlier: list[Item], own_input: list[Any]) -> None:
        """The handler holds this object. Holding it in turn would keep a large response until garbage is collected."""
        self._responses, self._messages = handler.response_store, handler.msg_store
        self._is_harmony = handler.use_harmony
        self._earlier, self._own_input = earlier, own_input
        self._namesake = handler.response_store.get(self._id)  # a client may give a response the id of the one before

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        call = current_request.get()
        if (stored := self._responses.get(self._id)) is self._namesake:
            return
        response, messages = stored.model_dump(mode="json", by_alias=True), self._messages[self._id]
        if call.first_called:
            response["created_at"] = int(call.first_called.timestamp())
        messages = [each.to_dict() for each in messages] if self._is_harmony else to_jsonable_python(messages)
        items = input_items.listed([*self._earlier, *to_jsonable_python(self._own_input, exclude_none=True)], self._id)
        await call.save_response(self._id, stored_response.encode(response, messages, items))
