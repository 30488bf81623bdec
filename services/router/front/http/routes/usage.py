"""Shows the usage ledger."""

import asyncio
import contextlib
import operator
from datetime import UTC, date, datetime, timedelta

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.router.front.http.routes.call import RouteCall, checked, json_response
from baton.state.store import RedisAway
from baton.state.usage import COUNTS, DIMENSIONS

_USUAL_DAYS = 30
_MOST_DAYS = 366
_MOST_ROWS = 100_000
_FLUSH_SECONDS = 1.0


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    start: str = ""
    end: str = ""
    team: str | None = None
    model: str | None = None
    group_by: str = ",".join(DIMENSIONS)


async def show_all(call: RouteCall) -> Response:
    return await _show(call, None)


async def show_own(call: RouteCall) -> Response:
    return await _show(call, call.caller.name)


async def _show(call: RouteCall, caller: str | None) -> Response:
    query, ledger = checked(call.query, _Query), call.router.ledger
    days, dimensions = _days(query), _dimensions(query)
    with contextlib.suppress(RedisAway, TimeoutError):  # a Redis that is only full can still be read
        async with asyncio.timeout(_FLUSH_SECONDS):
            await ledger.flush()
    groups: dict[tuple[str, ...], tuple[int, ...]] = {}
    for day in days:
        for entry in await ledger.read(day, caller):
            if query.team in (None, entry.team) and query.model in (None, entry.model):
                names = tuple(getattr(entry, name) for name in dimensions)
                groups[names] = tuple(map(operator.add, groups.get(names, (0,) * len(COUNTS)), entry.counts))
        if len(groups) > _MOST_ROWS:
            raise RequestError(400, f"this has over {_MOST_ROWS:,} rows; ask for fewer days, or group by less")

    def reply() -> Response:
        rows = [dict(zip((*dimensions, *COUNTS), (*names, *groups[names]), strict=True)) for names in sorted(groups)]
        return json_response({"start": days[0], "end": days[-1], "group_by": dimensions, "data": rows})

    return await asyncio.to_thread(reply)  # many rows would pause every stream


def _days(query: _Query) -> list[date]:
    end = _day(query.end, "end") or datetime.now(UTC).date()
    start = _day(query.start, "start") or date.fromordinal(max(1, end.toordinal() - _USUAL_DAYS + 1))
    count = (end - start).days + 1
    if count < 1:
        raise RequestError(400, f"the start, {start}, is after the end, {end}", param="start")
    if count > _MOST_DAYS:
        raise RequestError(400, f"from {start} to {end} is more than {_MOST_DAYS} days", param="start")
    return [start + timedelta(days) for days in range(count)]


def _day(text: str, name: str) -> date | None:
    try:
        return date.fromisoformat(text.strip()) if text else None
    except ValueError:
        raise RequestError(400, f"the {name} must be a day as YYYY-MM-DD, but is {text[:40]!r}", param=name) from None


def _dimensions(query: _Query) -> list[str]:
    names = query.group_by.replace(",", " ").split()
    if unknown := set(names).difference(DIMENSIONS):
        known = ", ".join(DIMENSIONS)
        raise RequestError(400, f"cannot group by {min(unknown)[:40]!r}; choose from {known}", param="group_by")
    return list(dict.fromkeys(names))
