"""What a route's handler is given."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.types import Receive, Scope

from baton.common.errors import RequestError
from baton.common.service_tier import ServiceTier
from baton.common.settings import Limits
from baton.router.batches.service import Batches
from baton.router.core import Router
from baton.router.front.http.limits import parse_json, read_body
from baton.router.front.http.reply import Reply
from baton.router.request.caller import Caller
from baton.router.request.request import Request
from baton.state.records import State

T = TypeVar("T")

_BODY_SECONDS = 60
_INLINE_PARSE_BYTES = 1 << 18


@dataclass(slots=True)
class BatchLine:
    """What sets the call for a line of a batch apart from a client's."""

    tier: ServiceTier
    on_state: Callable[[State], None]
    request: Request | None = None  # once it is open

    def adjust(self, fields: dict[str, Any], path: str) -> None:
        if fields.get("stream") not in (None, False):
            raise RequestError(400, "a request in a batch cannot stream", param="stream")
        fields["service_tier"] = self.tier.value
        if path == "/v1/responses" and fields.get("store") is None:  # or a batch would displace all stored responses
            fields["store"] = False

    def follow(self, request: Request) -> None:
        self.request, request.on_state = request, self.on_state


@dataclass(slots=True)
class RouteCall:
    router: Router
    caller: Caller
    id: str  # from the path
    headers: Mapping[bytes, bytes]
    scope: Scope
    receive: Receive
    reply: Reply
    line: BatchLine | None = None

    @property
    def leaves_half(self) -> bool:
        """Whether the call must leave half of its team's limits, so that a batch gets its own team no 429."""
        return self.line is not None and self.line.tier is ServiceTier.FLEX

    @property
    def batches(self) -> Batches:
        if not self.router.batches:
            raise RequestError(501, "files and batches need a --file-store, which all routers of the cluster share")
        return self.router.batches

    @property
    def query(self) -> dict[str, str]:
        return dict(QueryParams(self.scope["query_string"]))

    async def json(self) -> Any:
        return (await self.read(parse_json))[1]

    async def read(self, parse: Callable[[bytes, Limits], T]) -> tuple[bytes, T]:
        """Returns the body, and what `parse` makes of it. The limits on its size and its time to arrive apply."""
        limits = self.router.settings
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                body = await read_body(self.receive, self.headers, limits)
        except TimeoutError:
            raise RequestError(408, f"the body did not arrive in {_BODY_SECONDS} s") from None
        is_large = len(body) > _INLINE_PARSE_BYTES
        return body, await asyncio.to_thread(parse, body, limits) if is_large else parse(body, limits)


def checked(fields: Any, kind: type[T], *, strict: bool = True) -> T:
    """Converts a body or a query to a struct, or refuses it with a 400. A query is not `strict`, as it is all text."""
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
