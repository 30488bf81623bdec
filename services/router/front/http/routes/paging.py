"""Pages through a caller's files or batches, as both OpenAI and Anthropic do."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from baton.common.errors import RequestError
from baton.router.batches.catalog import is_id
from baton.router.front.http.routes.call import RouteCall, json_response


async def ids_after(call: RouteCall, prefix: str, cursor: str | None, *, newest_first: bool = True) -> list[str]:
    """The cursor need not exist any longer, so a client can delete what it lists."""
    if cursor and not is_id(cursor, prefix):
        raise RequestError(400, f"a cursor must be an id that starts with {prefix}")
    ids = await call.batches.files.catalog.ids(call.caller.name, prefix)
    if newest_first:
        return [id for id in ids if not cursor or id < cursor]
    return [id for id in reversed(ids) if not cursor or id > cursor]


async def page_of(items: AsyncIterator[dict[str, Any]], limit: int, *, reverses: bool = False) -> Response:
    data: list[dict[str, Any]] = []
    while len(data) < limit and (item := await anext(items, None)):
        data.append(item)
    if reverses:
        data.reverse()
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    has_more = await anext(items, None) is not None
    return json_response({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more})
