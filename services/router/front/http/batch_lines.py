"""Sends a line of a batch down the path of an ordinary request."""

import logging
import math

import msgspec
from starlette.types import Message

from baton.common.errors import RequestError
from baton.router.batches import answers
from baton.router.batches.feeder import Attempt
from baton.router.core import Router
from baton.router.front.http.errors import error_response
from baton.router.front.http.reply import Reply
from baton.router.front.http.routes.call import BatchLine, RouteCall
from baton.router.front.http.routes.inference import run_model
from baton.router.request.caller import Caller

logger = logging.getLogger(__name__)

_HEADERS = {b"content-type": b"application/json"}
_WAIT_STATUSES = (429, 503)  # the line is not at fault, so it waits for as long as its batch lasts
_MOST_WAIT_SECONDS = 60.0
_FAILED = RequestError(500, "the router failed; its log has the cause")


class _Error(msgspec.Struct):
    message: str


class _ErrorBody(msgspec.Struct):
    error: _Error


async def send_line(router: Router, caller: Caller, path: str, body: bytes, attempt: Attempt) -> answers.Reply:
    unsent: list[Message] = [{"type": "http.request", "body": body}]
    received: list[Message] = []

    async def receive() -> Message:
        if unsent:
            return unsent.pop()
        await attempt.stop.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        received.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": list(_HEADERS.items())}
    reply, line = Reply(send, closes=False), BatchLine(attempt.tier, attempt.on_state)
    try:
        await run_model(RouteCall(router, caller, "", _HEADERS, scope, receive, reply, line))
        if b"json" not in dict(received[0]["headers"])[b"content-type"]:
            raise RequestError(400, "a request in a batch must ask for a reply in JSON")
    except Exception as error:
        if not isinstance(error, RequestError):  # it would end the batch's run each time that the line came up
            logger.exception("A line of a batch failed in the router", extra={"request_id": reply.request_id})
        received.clear()
        await error_response(error if isinstance(error, RequestError) else _FAILED, path)(scope, receive, reply.send)

    status, headers = received[0]["status"], dict(received[0]["headers"])
    text = b"".join(message["body"] for message in received[1:])
    if status >= 400 and path == "/v1/messages":  # vLLM's own refusals have types that Anthropic's SDK does not know
        message = msgspec.json.decode(text, type=_ErrorBody).error.message
        text = bytes(error_response(RequestError(status, message), path).body)
    wait = None
    if status in _WAIT_STATUSES and headers[b"x-should-retry"] == b"true":
        wait = min(float(headers.get(b"retry-after", math.inf)), _MOST_WAIT_SECONDS)
    return answers.Reply(status, text, reply.request_id, wait, line.request.usage if line.request else None)
