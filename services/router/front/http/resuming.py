"""Makes a reply the same on every router, numbers its events, and leaves out those that the client has."""

import math
import re

from baton.common.errors import RequestError

_CREATED = re.compile(rb'("created(?:_at)?":)\d{10}')
# What Anthropic's `messages.stream()` builds its message on. It fails on a stream that starts without them.
_FRAME = re.compile(rb'event: (?:message_start|content_block_start)\n|[^\n]*\ndata: [^\n]*"type":"input_json_delta"')


class PastTheEnd(RequestError):
    def __init__(self) -> None:
        super().__init__(410, "this stream cannot be resumed: it has no event with that id", retry_after=math.inf)


class Resuming:
    def __init__(self, created: int, last_event_id: int, *, repeats_frame: bool) -> None:
        self._created = created
        self._last_event_id = last_event_id
        self._repeats_frame = repeats_frame
        self._event_id = 0
        self._frame: list[bytes] = []

    @property
    def is_behind_client(self) -> bool:
        return self._event_id < self._last_event_id

    def whole(self, body: bytes) -> bytes:
        return _CREATED.sub(rb"\g<1>%d" % self._created, body, count=1)

    def event(self, body: bytes, *, is_new: bool) -> bytes:
        """`is_new`: it comes of an output that was not stored before this call."""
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
