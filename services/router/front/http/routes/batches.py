"""OpenAI's Batch API."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.router.batches.records import BATCH_PREFIX, Batch, Outcome, Status
from baton.router.front.http.routes.call import RouteCall, checked, json_response
from baton.router.front.http.routes.files import ExpiresAfter
from baton.router.front.http.routes.paging import ids_after, page_of

_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
_WINDOW = re.compile(r"([1-9][0-9]{0,6})([smhd])")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MOST_WINDOW_SECONDS = 7 * 86400
_Key = Annotated[str, msgspec.Meta(max_length=64)]
_Value = Annotated[str, msgspec.Meta(max_length=512)]


class _Creation(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: Annotated[dict[_Key, _Value], msgspec.Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


class _Page(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20


async def create(call: RouteCall) -> Response:
    batches, given = call.batches, checked(await call.json(), _Creation)
    if given.endpoint not in _ENDPOINTS:
        raise RequestError(400, f"endpoint must be one of {', '.join(_ENDPOINTS)}", param="endpoint")
    window = _WINDOW.fullmatch(given.completion_window)
    if not window or (seconds := int(window[1]) * _UNITS[window[2]]) > _MOST_WINDOW_SECONDS:
        raise RequestError(
            400, 'completion_window is a time such as "24h", from "1s" to "7d"', param="completion_window"
        )
    file = await batches.files.find(call.caller.name, given.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise RequestError(400, 'the input file must have the purpose "batch"', param="input_file_id")
    expiry = given.output_expires_after
    batch = await batches.create(
        call.caller,
        BATCH_PREFIX,
        seconds,
        endpoint=given.endpoint,
        input_file_id=file.id,
        input_bytes=file.size,
        completion_window=given.completion_window,
        metadata=given.metadata,
        output_seconds=batches.files.lifetime(expiry.seconds if expiry else None),
    )
    return json_response(_shown(batch))


async def list_all(call: RouteCall) -> Response:
    page = checked(call.query, _Page, strict=False)
    ids = await ids_after(call, BATCH_PREFIX, page.after)
    return await page_of((_shown(batch) async for batch in latest_of(call, ids)), page.limit)


async def show(call: RouteCall) -> Response:
    return json_response(_shown(await call.batches.find(call.caller.name, call.id, BATCH_PREFIX)))


async def cancel(call: RouteCall) -> Response:
    batch = await call.batches.cancel(await call.batches.find(call.caller.name, call.id, BATCH_PREFIX))
    if Status.CANCELLING not in batch.entered_at:
        raise RequestError(409, f"Cannot cancel a batch with status '{batch.status}'.")
    return json_response(_shown(batch))


async def latest_of(call: RouteCall, ids: list[str]) -> AsyncIterator[Batch]:
    async for record in call.batches.files.catalog.load_each(call.caller.name, ids):
        if isinstance(record, Batch) and (batch := await call.batches.latest(record)):
            yield batch


def _shown(batch: Batch) -> dict[str, Any]:
    succeeded, tokens = batch.counts.get(Outcome.SUCCEEDED, 0), batch.tokens.get
    times = {status: int(time) for status, time in batch.entered_at.items()}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "errors": {"object": "list", "data": [batch.problem]} if batch.problem else None,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "output_file_id": batch.output_file_id if batch.has_ended else None,
        "error_file_id": batch.error_file_id if batch.has_ended else None,
        "created_at": int(batch.created_at),
        "expires_at": int(batch.expires_at),
        **{f"{status}_at": times.get(status) for status in Status if status is not Status.VALIDATING},
        "request_counts": {
            "total": batch.total,
            "completed": succeeded,
            "failed": batch.total - batch.unanswered - succeeded,
        },
        "usage": {
            "input_tokens": tokens("input", 0),
            "input_tokens_details": {"cached_tokens": tokens("cached", 0)},
            "output_tokens": tokens("output", 0),
            "output_tokens_details": {"reasoning_tokens": tokens("reasoning", 0)},
            "total_tokens": tokens("input", 0) + tokens("output", 0),
        },
        "metadata": batch.metadata,
    }
