"""Shows and deletes stored responses. No model is involved, so a response outlives the one that made it."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.frontend.stored_response import StoredResponse
from baton.router.core import Router
from baton.router.request.caller import Caller

T = TypeVar("T")


class _Retrieval(msgspec.Struct):
    stream: bool = False


class _Page(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def show(router: Router, caller: Caller, response_id: str, query: Mapping[str, str]) -> Response:
    if _parse(query, _Retrieval).stream:
        raise RequestError(400, "stream is not supported here", param="stream")
    return _json((await _load(router, caller, response_id)).response)


async def delete(router: Router, caller: Caller, response_id: str) -> Response:
    if not await router.responses.delete(caller, response_id):
        raise _not_found(response_id)
    return _json({"id": response_id, "object": "response", "deleted": True})


async def list_input_items(router: Router, caller: Caller, response_id: str, query: Mapping[str, str]) -> Response:
    page = _parse(query, _Page)
    items = await asyncio.to_thread((await _load(router, caller, response_id)).input_items)
    if page.order == "desc":
        items.reverse()
    if page.after:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise RequestError(400, "no input item of this response has that id", param="after")
        items = items[ids.index(page.after) + 1 :]
    data = items[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return _json(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > len(data)}
    )


async def _load(router: Router, caller: Caller, response_id: str) -> StoredResponse:
    if found := await router.responses.load(caller, response_id):
        return StoredResponse.decode(found)
    raise _not_found(response_id)


def _not_found(response_id: str) -> RequestError:
    return RequestError(404, f"Response with id '{response_id[:256]}' not found.", param="response_id")


def _parse(query: Mapping[str, str], kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from None


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
