"""Shows requests' records, and cancels requests."""

from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response

from baton.router.front.http.routes.call import RouteCall, json_response
from baton.state.records import Record


async def show(call: RouteCall) -> Response:
    return json_response(_shown(await call.router.requests.find_record(call.id, call.caller)))


async def cancel(call: RouteCall) -> Response:
    await call.router.requests.cancel(call.id, call.caller)
    return json_response({"id": call.id}, 202)


async def list_recent(call: RouteCall) -> Response:
    return _listed(call, await call.router.records.latest(failed=False))


async def list_failed(call: RouteCall) -> Response:
    return _listed(call, await call.router.records.latest(failed=True))


async def list_slowest(call: RouteCall) -> Response:
    records = await call.router.records.latest(failed=False)
    return _listed(call, sorted(records, key=lambda record: -record.timings.get("total_seconds", 0.0)))


def _listed(call: RouteCall, records: Iterable[Record]) -> Response:
    visible = (record for record in records if call.caller.sees_all or record.caller == call.caller.name)
    return json_response({"requests": list(map(_shown, visible))})


def _shown(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    fields["caller"] = fields.pop("caller_name")  # the stored `caller` is a digest
    return {name: value for name, value in fields.items() if name not in ("epoch", "version")}
