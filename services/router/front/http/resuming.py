"""Makes a reply the same on every router, numbers its events, and leaves out those that the client has."""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from baton.common.errors import RequestError
from baton.common.service_tier import ServiceTier
from baton.router.core import Router
from baton.router.request.caller import Caller
from baton.state.token_logs import OwnedLog

_MAX_KEY_BYTES = 1024
_CREATED = re.compile(rb'("created(?:_at)?":)\d{10}')
# The events that Anthropic's `messages.stream()` needs first. A resumed stream repeats them, or that SDK would fail.
_FRAME = re.compile(rb'event: (?:message_start|content_block_start)\n|[^\n]*\ndata: [^\n]*"type":"input_json_delta"')


async def open_log(
    router: Router,
    path: str,
    fields: dict[str, Any],
    headers: Mapping[bytes, bytes],
    caller: Caller,
    request_id: str,
    tier: ServiceTier,
) -> OwnedLog | None:
    """Opens the stored token log of a resumable call. Returns None for any other call."""
    key, resuming = headers.get(b"idempotency-key"), bool(headers.get(b"last-event-id"))
    if key is None:
        if resuming:
            raise RequestError(400, "Last-Event-ID needs the request's Idempotency-Key")
        return None
    if not 0 < len(key) <= _MAX_KEY_BYTES:
        raise RequestError(400, f"an Idempotency-Key has 1 to {_MAX_KEY_BYTES} bytes")
    # Spacing and the order of top-level fields do not matter. Deeper order does, as in a schema's properties.
    digest = hashlib.sha256(msgspec.json.encode([path, sorted(fields.items())])).hexdigest()
    return await router.token_logs.open(caller, key, digest, request_id, tier, resuming=resuming)


def last_event_id(headers: Mapping[bytes, bytes]) -> int:
    value = headers.get(b"last-event-id", b"").strip() or b"0"
    if not (value.isdigit() and len(value) < 20):
        raise RequestError(400, "Last-Event-ID must be the id of an event")
    return int(value)


class PastTheEnd(RequestError):
    def __init__(self) -> None:
        super().__init__(410, "this stream cannot be resumed: it has no event with that id", retry_after=math.inf)


class Resuming:
    def __init__(self, log: OwnedLog, version: str, last_event_id: int, *, repeats_frame: bool) -> None:
        """`version` is the one whose API layer writes the reply. It may replay a request that another has finished."""
        self._created = log.head.created
        self._versions = version.encode(), (log.model_version or version).encode()
        self._last_event_id = last_event_id
        self._repeats_frame = repeats_frame
        self._event_id = 0
        self._frame: list[bytes] = []

    @property
    def is_behind_client(self) -> bool:
        return self._event_id < self._last_event_id

    def whole(self, body: bytes) -> bytes:
        if self._versions[0] != self._versions[1]:
            body = re.sub(
                rb'("system_fingerprint":"[^"]*-)%b"' % self._versions[0], rb'\g<1>%b"' % self._versions[1], body
            )
        return _CREATED.sub(rb"\g<1>%d" % self._created, body, count=1)

    def event(self, body: bytes, *, is_new: bool) -> bytes:
        """Numbers an event, or drops one that the client has. `is_new` says that its tokens are not replayed."""
        if body.startswith(b":"):
            return body
        was_behind = self.is_behind_client
        self._event_id += 1
        if not was_behind:
            frame, self._frame = b"".join(self._frame), []
            return b"%sid: %d\n%s" % (frame, self._event_id, self.whole(body))
        if is_new:  # the client has more than was stored, so this would be the end of another answer
            raise PastTheEnd
        if self._repeats_frame and _FRAME.match(body):
            self._frame.append(body)
        return b""
