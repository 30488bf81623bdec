"""Stands between one client and vLLM's handler, so that errors, disconnects and resuming work alike on every route."""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.common.errors import RequestError
from baton.common.http import WRITE_NOW
from baton.common.logs import holding_vllms_lines
from baton.common.settings import RouterSettings
from baton.frontend.interface import current_request
from baton.router.front.http.errors import error_event, error_response
from baton.router.front.http.resuming import PastTheEnd, Resuming
from baton.router.request.request import Request, StartOver

logger = logging.getLogger(__name__)

_BODY_ID = re.compile(rb'"id":("(?:[^"\\]|\\.)+")')
_BODY_ID_WITHIN_BYTES = 1024


class Relay:
    def __init__(
        self,
        request: Request,
        settings: RouterSettings,
        scope: Scope,
        body: bytes,
        send: Send,
        resuming: Resuming | None,
        *,
        may_start_over: bool = False,
    ) -> None:
        # Another version can answer the call for as long as the client has had nothing of this one's.
        self.body_to_repeat = body if may_start_over else None
        self._request = request
        self._grace_seconds = settings.resume_grace_seconds if resuming else 0
        self._keep_alive_seconds = settings.sse_keep_alive_interval
        self._scope = scope
        self._write_to_client: Callable[[bytes], bool] = scope.pop(WRITE_NOW, None)
        if self._write_to_client is not None and not resuming:
            scope[WRITE_NOW] = self._write_now
        self._body: bytes | None = body
        self._client = send
        self._resuming = resuming
        self._held: list[Message] = []
        self._is_stream = self._has_begun = self._is_complete = self._is_quiet = self._is_named = False
        self._refusal: RequestError | None = None

    async def serve(self, app: ASGIApp, receive: Receive) -> None:
        request = self._request
        request.spawn(self._watch_client(receive))
        request.pool.calls.add(self._on_replaced)
        token = current_request.set(request)
        with holding_vllms_lines() as lines:
            try:
                await self._run_until_end(app)
            except Exception:
                if request.error in (None, self._refusal):  # otherwise it only follows from that error
                    logger.exception("A handler failed", extra={"request_id": request.id})
            finally:
                request.pool.calls.discard(self._on_replaced)
                current_request.reset(token)
                self._scope.pop(WRITE_NOW, None)  # a reference cycle, which would keep the request in memory
                request.end(RequestError(500, "the router failed; its log has the cause"))
            if request.error and request.error.status < 499:  # vLLM has only logged what the client is told
                lines.clear()
        if request.error and not (self._is_complete or isinstance(request.error, StartOver)):
            await self._send_error(request.error, receive)

    def _on_replaced(self) -> None:
        """The request's version has no worker that takes work. One that drains may still finish the request."""
        request = self._request
        if not (request.recorder and request.recorder.record.state == "queued"):
            return
        if self.body_to_repeat is not None and not (request.owned_log and request.recorder.record.output_tokens):
            request.end(StartOver())
        elif not request.pool.has_workers:
            why = "the version of the model that began this request has been replaced"
            request.end(RequestError(410, why, retry_after=math.inf) if request.owned_log else RequestError(503, why))

    async def _run_until_end(self, app: ASGIApp) -> None:
        """Cancels the handler when the request ends. If the reply is complete, its last write may still go on."""

        def cancel() -> None:
            if not self._is_complete:
                handling.reschedule(0)

        async with asyncio.timeout(None) as handling:
            self._request.on_end = cancel
            try:
                await app(self._scope, self._receive, self._send)
            finally:
                self._request.on_end = None

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        await asyncio.sleep(self._grace_seconds)
        raise RequestError(499, "the client went away")

    async def _keep_alive(self) -> None:
        """Proxies and clients give up on a stream that says nothing, as one may while it waits for room."""
        while True:
            self._is_quiet = True
            await asyncio.sleep(self._keep_alive_seconds / 2)  # so that no silence is longer than the whole
            if self._is_quiet:
                await self._client({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

    async def _receive(self) -> Message:
        if self._body is None:
            await asyncio.Future()  # the handler is cancelled, and so need not learn of a disconnect
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    def _write_now(self, event: bytes) -> bool:
        self._is_quiet = False
        return not self._request.error and self._write_to_client(event)

    def _send(self, message: Message) -> Awaitable[None]:
        request = self._request
        if self._is_named and message.get("more_body") and not (request.owned_log or request.error):
            self._is_quiet = False
            return self._client(message)
        return self._inspect_and_send(message)

    async def _inspect_and_send(self, message: Message) -> None:
        request = self._request
        if message["type"] == "http.response.start":
            self._is_stream = any(b"text/event-stream" in value for _, value in message["headers"])
            if message["status"] >= 400:
                self._refusal = RequestError(message["status"], "the API refused the request")
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if self._resuming and not self._resume(self._resuming, message, is_last=is_last):
            return
        if not self._has_begun:
            # A stream's 200 waits until the request is placed, so that a refusal can still have its own status.
            self._held.append(message)
            is_behind = self._resuming and self._resuming.is_behind_client
            # While a model has two versions it waits for the first event, so that the request can still start over.
            is_early = bool(request.pool.siblings) and message["type"] == "http.response.start"
            if self._is_stream and request.recorder and not (is_behind or is_early):
                await request.recorder.placed.wait()
            elif not is_last:
                return
        if request.error:
            return
        messages, self._held = self._held or [message], []
        if not (self._is_named or self._refusal):
            self._note_body_id(messages)
        if is_last:
            self._is_complete = True
            request.end(self._refusal)  # first, so that a client that has its reply finds the record final
        elif self._keep_alive_seconds and not self._has_begun:
            request.spawn(self._keep_alive())
        self._has_begun, self._is_quiet, self.body_to_repeat = True, False, None
        for each in messages:
            await self._client(each)

    def _resume(self, resuming: Resuming, message: Message, *, is_last: bool) -> bool:
        """Returns whether anything is left of the message."""
        try:
            if body := message.get("body"):
                is_new = self._request.has_new_outputs
                message["body"] = resuming.event(body, is_new=is_new) if self._is_stream else resuming.whole(body)
                return is_last or bool(message["body"])
            if is_last and self._is_stream and resuming.is_behind_client:
                raise PastTheEnd
        except PastTheEnd as error:
            self._request.end(error)
        return True

    def _note_body_id(self, messages: list[Message]) -> None:
        first = next((each["body"] for each in messages if each.get("body")), b"")
        if (recorder := self._request.recorder) and (found := _BODY_ID.search(first, 0, _BODY_ID_WITHIN_BYTES)):
            recorder.note_response_id(msgspec.json.decode(found[1]))
        self._is_named = bool(first)

    async def _send_error(self, error: RequestError, receive: Receive) -> None:
        path = self._scope["path"]
        if self._has_begun:
            await self._client({"type": "http.response.body", "body": error_event(error, path)})
        else:
            await error_response(error, path)(self._scope, receive, self._client)
