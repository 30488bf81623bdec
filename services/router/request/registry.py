"""Finds and cancels requests, whichever router has them."""

import re

from baton.common.errors import RequestError
from baton.router.request.caller import Caller
from baton.router.request.request import Call, Request, Shared
from baton.state.former_keys import FormerKeys
from baton.state.members import Members
from baton.state.records import FINAL_STATES, Record
from baton.state.token_logs import OwnedLog

_REQUEST_ID = re.compile(r"req_[0-9a-f]{24}")
CANCELLED = "the request was cancelled"


class Registry:
    def __init__(self, shared: Shared, members: Members, former_keys: FormerKeys) -> None:
        self.live = shared.live
        self._shared = shared
        self._records = shared.telemetry.records
        self._former_keys = former_keys
        self._members = members

    def open(self, call: Call, earlier: Record | None = None) -> Request:
        return Request(self._shared, call, None, earlier)

    async def open_resumable(self, call: Call, log: OwnedLog) -> Request:
        earlier = await self._records.load(log.head.request_id) if log.epoch > 1 else None
        return Request(self._shared, call, log, earlier)

    async def take_cancels(self) -> None:
        """Carries out the cancels that clients have sent to other routers."""
        for request_id in await self._records.take_cancels(self._shared.router_id) if self.live else ():
            if request := self.live.get(request_id):
                request.end(RequestError(499, CANCELLED))

    async def find_record(self, request_id: str, caller: Caller) -> Record:
        """Finds a record by Baton's id, by the id in the reply's body, or by the client's own X-Request-Id."""
        record = await self._visible_record(request_id, caller)
        if record is None and self._shared.store.is_configured:
            names = None if caller.sees_all else [caller.name, *await self._former_keys.of(caller)]
            found = await self._records.find_id(request_id, names)
            record = await self._visible_record(found, caller) if found else None
        if record is None:
            raise RequestError(404, "no request has this id, or its record has expired")
        if record.id not in self.live and record.state not in FINAL_STATES and not await self._has_owner(record):
            record.state, record.error = "failed", "its router died"
        return record

    async def cancel(self, request_id: str, caller: Caller) -> None:
        record = await self.find_record(request_id, caller)
        if request := self.live.get(record.id):
            request.end(RequestError(499, CANCELLED))
        elif record.state not in FINAL_STATES:
            await self._records.ask_cancel(record)

    async def _visible_record(self, request_id: str, caller: Caller) -> Record | None:
        live, record = self.live.get(request_id), None
        if live and live.recorder and live.recorder.record.state not in FINAL_STATES:
            record = live.recorder.record
        elif _REQUEST_ID.fullmatch(request_id):
            record = await self._records.load(request_id)
        if record is None or caller.sees_all or record.caller == caller.name:
            return record
        return record if record.caller in await self._former_keys.of(caller) else None

    async def _has_owner(self, record: Record) -> bool:
        return record.router != self._shared.router_id and any(
            member.id == record.router for member in await self._members.live()
        )
