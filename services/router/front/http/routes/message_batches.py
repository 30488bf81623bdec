"""Anthropic's Message Batches API."""

from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.router.batches.records import MESSAGE_BATCH_PREFIX, Batch, Outcome, Status
from baton.router.front.http.routes.batches import latest_of
from baton.router.front.http.routes.call import RouteCall, checked, json_response
from baton.router.front.http.routes.files import download
from baton.router.front.http.routes.paging import ids_after, page_of
from baton.router.front.http.routes.uploads import message_requests_of

_WINDOW_SECONDS = 86400


class _Page(msgspec.Struct):
    after_id: str | None = None
    before_id: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20


async def create(call: RouteCall) -> Response:
    batches = call.batches
    async with message_requests_of(call) as (lines, total, size):
        batch = await batches.create(
            call.caller,
            MESSAGE_BATCH_PREFIX,
            _WINDOW_SECONDS,
            lines,
            endpoint="/v1/messages",
            input_bytes=size,
            total=total,
            completion_window="24h",
            output_seconds=batches.files.lifetime(None),
        )
    return json_response(_shown(batch))


async def list_all(call: RouteCall) -> Response:
    page = checked(call.query, _Page, strict=False)
    if page.after_id and page.before_id:
        raise RequestError(400, "give after_id or before_id, not both")
    ids = await ids_after(call, MESSAGE_BATCH_PREFIX, page.before_id or page.after_id, newest_first=not page.before_id)
    batches = (_shown(batch) async for batch in latest_of(call, ids))
    return await page_of(batches, page.limit, reverses=bool(page.before_id))


async def show(call: RouteCall) -> Response:
    return json_response(_shown(await _find(call)))


async def cancel(call: RouteCall) -> Response:
    batch = await call.batches.cancel(await _find(call))
    if batch.has_ended and Status.CANCELLING not in batch.entered_at:
        raise RequestError(400, "the batch has ended, so it cannot be canceled")
    return json_response(_shown(batch))


async def results(call: RouteCall) -> Response:
    if not (batch := await _find(call)).has_ended:
        raise RequestError(400, "the batch has no results until it has ended")
    return await download(call, batch.id)


async def delete(call: RouteCall) -> Response:
    if not (batch := await _find(call)).has_ended:
        raise RequestError(400, "a batch can be deleted only once it has ended; cancel it first")
    await call.batches.files.catalog.delete(batch.owner, batch.id)
    return json_response({"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"})


async def _find(call: RouteCall) -> Batch:
    return await call.batches.find(call.caller.name, call.id, MESSAGE_BATCH_PREFIX)


def _shown(batch: Batch) -> dict[str, Any]:
    counts = batch.counts if batch.has_ended else {}  # as Anthropic's, they stay at zero until the end
    status = "ended" if batch.has_ended else "canceling" if batch.status is Status.CANCELLING else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": status,
        "request_counts": {
            "processing": batch.total - sum(counts.values()),
            **{"canceled" if each is Outcome.CANCELLED else each.value: counts.get(each, 0) for each in Outcome},
        },
        "created_at": _time(batch.created_at),
        "expires_at": _time(batch.expires_at),
        "cancel_initiated_at": _time(batch.entered_at.get(Status.CANCELLING)),
        "ended_at": _time(batch.entered_at[batch.status] if batch.has_ended else None),
        "archived_at": None,
        # The SDK joins this to its own base URL, so it is right behind any proxy.
        "results_url": f"/v1/messages/batches/{batch.id}/results" if batch.has_ended else None,
    }


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
