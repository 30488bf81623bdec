"""Puts a request's service tier into its reply. Of vLLM's handlers, only that of /v1/responses does so itself."""

from collections.abc import Callable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope, Send

from baton.common.http import WRITE_NOW
from baton.common.service_tier import ServiceTier

_BLANK = b'"service_tier":null'
_HAVE_A_BLANK = ("/v1/chat/completions", "/v1/completions")  # in a reply that is not streamed


def echoing(tier: ServiceTier, fields: dict[str, Any], scope: Scope, send: Send) -> Send:
    """Returns what to send the reply through. A request of the default tier that names none gets vLLM's own reply."""
    if fields.pop("service_tier", None) is None and tier is ServiceTier.DEFAULT:
        return send
    if scope["path"] == "/v1/responses":
        fields["service_tier"] = tier.value
        return send
    echo = _Echo(tier, scope["path"], send)
    write_now: Callable[[bytes], bool] | None = scope.get(WRITE_NOW)
    if write_now:
        scope[WRITE_NOW] = lambda event: write_now(echo.event(event))
    return echo.send


class _Echo:
    def __init__(self, tier: ServiceTier, path: str, send: Send) -> None:
        self._field = b'"service_tier":"%s"' % tier.encode()
        self._has_blank = path in _HAVE_A_BLANK
        # Of Anthropic's events, only the first describes the message.
        self._opening = b'"message":{' if path == "/v1/messages" else b"data: {"
        self._send = send
        self._start: Message | None = None  # of a JSON reply, until its new length is known
        self._is_stream = False

    def event(self, event: bytes) -> bytes:
        return event.replace(self._opening, self._opening + self._field + b",", 1)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._is_stream = kind.startswith("text/event-stream")
            if kind.startswith("application/json") and message["status"] == 200:
                self._start = message
                return
        elif start := self._start:
            self._start, message["body"] = None, self._whole(message["body"])
            if "content-length" in (headers := MutableHeaders(scope=start)):
                headers["content-length"] = str(len(message["body"]))
            await self._send(start)
        elif self._is_stream:
            message["body"] = self.event(message.get("body", b""))
        await self._send(message)

    def _whole(self, body: bytes) -> bytes:
        if self._has_blank and _BLANK in body:
            return body.replace(_BLANK, self._field, 1)
        return b"{%s,%s" % (self._field, body[1:]) if body.startswith(b'{"') else body
