"""What the router adds to every reply, whichever handler writes it."""

import secrets
from collections.abc import Awaitable, Callable, Iterator

from starlette.types import Message, Send

from baton.router.front.http.errors import PASSING_STATUSES
from baton.state.token_buckets import Bucket

_ID_HEADERS = ("x-request-id", "request-id")  # as OpenAI's and Anthropic's SDKs read it
EXPOSED_HEADERS = (
    *_ID_HEADERS,
    *("retry-after", "x-should-retry"),
    *(f"x-ratelimit-{name}-{unit}" for name in ("limit", "remaining", "reset") for unit in ("tokens", "requests")),
)


class Reply:
    def __init__(self, send: Send, *, closes: bool) -> None:
        self.request_id = f"req_{secrets.token_hex(12)}"
        self.buckets: dict[str, Bucket] = {}  # by their unit
        self.before_end: Callable[[], Awaitable[None]] | None = None
        self._send = send
        self._closes = closes

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            added = [(name.encode(), value.encode()) for name, value in self._headers(message)]
            message["headers"] = [*message["headers"], *added]
        elif self.before_end and not message.get("more_body"):
            return self._end(self.before_end, message)
        return self._send(message)

    async def _end(self, before_end: Callable[[], Awaitable[None]], message: Message) -> None:
        await before_end()
        await self._send(message)

    def _headers(self, start: Message) -> Iterator[tuple[str, str]]:
        for name in _ID_HEADERS:
            yield name, self.request_id
        for unit, bucket in self.buckets.items():  # OpenAI's
            yield f"x-ratelimit-limit-{unit}", str(bucket.limit)
            if bucket.level is not None:
                yield f"x-ratelimit-remaining-{unit}", str(max(0, int(bucket.level)))
                yield f"x-ratelimit-reset-{unit}", f"{bucket.seconds_until(bucket.limit):.3f}s"
        if start["status"] >= 400 and b"x-should-retry" not in dict(start["headers"]):  # a refusal of vLLM's
            yield "x-should-retry", "true" if start["status"] in PASSING_STATUSES else "false"
        if self._closes:
            yield "connection", "close"
