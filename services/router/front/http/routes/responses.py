"""Shows and deletes stored responses. No model is involved, so a response outlives the one that made it."""

import asyncio
from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.frontend.stored_response import StoredResponse
from baton.router.front.http.routes.call import RouteCall, checked, json_response


class _Retrieval(msgspec.Struct):
    stream: bool = False


class _Page(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def show(call: RouteCall) -> Response:
    if checked(call.query, _Retrieval, strict=False).stream:
        raise RequestError(400, "stream is not supported here", param="stream")
    return json_response((await _load(call)).response)


async def delete(call: RouteCall) -> Response:
    if not await call.router.responses.delete(call.caller, call.id):
        raise _not_found(call.id)
    return json_response({"id": call.id, "object": "response", "deleted": True})


async def list_input_items(call: RouteCall) -> Response:
    page = checked(call.query, _Page, strict=False)
    items = await asyncio.to_thread((await _load(call)).input_items)
    if page.order == "desc":
        items.reverse()
    if page.after:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise RequestError(400, "no input item of this response has that id", param="after")
        items = items[ids.index(page.after) + 1 :]
    data = items[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_response(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > len(data)}
    )


async def _load(call: RouteCall) -> StoredResponse:
    if found := await call.router.responses.load(call.caller, call.id):
        return StoredResponse.decode(found)
    raise _not_found(call.id)


def _not_found(response_id: str) -> RequestError:
    return RequestError(404, f"Response with id '{response_id[:256]}' not found.", param="response_id")
