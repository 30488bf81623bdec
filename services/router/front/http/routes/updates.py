"""Passes an operator's update of a model to the `baton up` that runs this router, and streams what that reports."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import StreamingResponse

from baton.common.errors import RequestError
from baton.common.network import connect_to_own_process
from baton.common.updates import UpdateEvent, UpdateRequest, control_address
from baton.router.front.http.routes.call import RouteCall, checked

_ANSWER_SECONDS = 600  # it may ask the hub about the source
_NO_SUPERVISOR = "no `baton up` runs this router. Start workers of the new version, and then stop the old ones"


async def update(call: RouteCall) -> None:
    """Closing the call cancels the update."""
    if not call.caller.sees_all:  # on an open cluster, any web page could otherwise make it load and run code
        raise RequestError(403, "this route always takes an admin key: start Baton with --admin-key")
    if not isinstance(fields := await call.json(), dict):
        raise RequestError(400, "the body is not a JSON object")
    request = checked(fields | {"name": call.id}, UpdateRequest)
    if not call.router.settings.traffic_file:
        raise RequestError(501, _NO_SUPERVISOR)
    with contextlib.ExitStack() as stack:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                reader, writer = await connect_to_own_process(control_address(call.router.settings.port))
                stack.callback(writer.close)
                await reader.readline()  # its description of the cluster
                writer.write(msgspec.json.encode(request) + b"\n")
                first = msgspec.json.decode(line := await reader.readline(), type=UpdateEvent)
        except (OSError, msgspec.DecodeError):
            raise RequestError(503, "`baton up` did not answer; its log has the cause") from None
        if first.status == "failed":
            raise RequestError(400, first.message)

        async def lines() -> AsyncIterator[bytes]:
            yield line
            async for later in reader:
                yield later

        # Starlette watches for a disconnect only under an older version of ASGI.
        scope = {**call.scope, "asgi": {"spec_version": "2.0"}}
        await StreamingResponse(lines(), media_type="application/x-ndjson")(scope, call.receive, call.reply.send)
