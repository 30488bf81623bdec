"""Stands between one client and vLLM's handler, so that errors, disconnects and resuming work alike on every route."""

import asyncio
import logging
import re
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.common.errors import RequestError
from baton.engine.interface import current_exchange
from baton.router.exchange import Exchange
from baton.router.http.errors import error_event, error_response

logger = logging.getLogger(__name__)

_CREATED = re.compile(rb'("created(?:_at)?":)\d{10}')


class Relay:
    def __init__(self, exchange: Exchange, scope: Scope, body: bytes, send: Send, last_event_id: int) -> None:
        self._exchange = exchange
        # Below ASGI 2.4, Starlette ends a stream as soon as `receive` tells of a disconnect.
        self._scope = {**scope, "asgi": {"version": "3.0", "spec_version": "2.3"}}
        self._body: bytes | None = body
        self._client = send
        self._last_event_id = last_event_id
        self._event_id = 0
        self._held: list[Message] = []
        self._is_stream = self._has_begun = self._is_complete = False
        self._refusal: RequestError | None = None

    async def serve(self, app: ASGIApp, receive: Receive, grace_seconds: float) -> None:
        exchange = self._exchange
        exchange.spawn(self._watch_client(receive, grace_seconds if exchange.lease else 0))
        token = current_exchange.set(exchange)
        try:
            await app(self._scope, self._receive, self._send)
        except Exception:
            if exchange.error in (None, self._refusal):  # otherwise it only follows from that error
                logger.exception("A handler failed", extra={"request_id": exchange.id})
        finally:
            current_exchange.reset(token)
            exchange.end(RequestError(500, "the router failed; its log has the cause"))
        if exchange.error and not self._is_complete:
            await self._send_error(exchange.error, receive)

    async def _watch_client(self, receive: Receive, grace_seconds: float) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        await asyncio.sleep(grace_seconds)
        raise RequestError(499, "the client went away")

    async def _receive(self) -> Message:
        """However the exchange ends, the handler sees a disconnect, and cleans up as it would for one."""
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._exchange.ended.wait()
        if self._is_complete:
            # A disconnect would cancel the last write to a slow reader. The handler cancels this wait after it.
            await asyncio.Future()
        return {"type": "http.disconnect"}

    def _send(self, message: Message) -> Awaitable[None]:
        exchange = self._exchange
        if self._has_begun and message.get("more_body") and not (exchange.lease or exchange.error):
            return self._client(message)  # nearly every token's path
        return self._send_with_care(message)

    async def _send_with_care(self, message: Message) -> None:
        exchange = self._exchange
        if message["type"] == "http.response.start":
            self._is_stream = any(b"text/event-stream" in value for _, value in message["headers"])
            if message["status"] >= 400:
                self._refusal = RequestError(message["status"], "the API refused the request")
        elif exchange.lease and message.get("body"):
            message["body"] = self._make_resumable(message["body"], exchange.lease.head.created)
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if not self._has_begun:
            # A stream's 200 waits until the request is placed, so that a refusal can still have its own status.
            self._held.append(message)
            if self._is_stream and exchange.account:
                await exchange.account.placed.wait()
            elif not is_last:
                return
        if exchange.error:
            return
        if is_last:
            self._is_complete = True
            exchange.end(self._refusal)  # first, so that a client that has its reply finds the record final
        if self._has_begun:
            await self._client(message)
            return
        self._has_begun = True
        while self._held:
            await self._client(self._held.pop(0))

    def _make_resumable(self, body: bytes, created: int) -> bytes:
        body = _CREATED.sub(rb"\g<1>%d" % created, body, count=1)
        if not self._is_stream or body.startswith(b":"):
            return body
        self._event_id += 1
        return b"id: %d\n%s" % (self._event_id, body) if self._event_id > self._last_event_id else b""

    async def _send_error(self, error: RequestError, receive: Receive) -> None:
        path = self._scope["path"]
        if self._has_begun:
            await self._client({"type": "http.response.body", "body": error_event(error, path)})
        else:
            await error_response(error, path)(self._scope, receive, self._client)
