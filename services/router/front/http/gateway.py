"""The door of a router: an allow-list of routes, then keys, limits and the right handler."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TypeVar

from starlette.datastructures import QueryParams
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.common.errors import RequestError
from baton.frontend.interface import BODY, GENERATING_PATHS, POOLING_PATHS
from baton.router.core import Router
from baton.router.front.http import routes
from baton.router.front.http.auth import Keys
from baton.router.front.http.errors import error_response
from baton.router.front.http.limits import parse_body, parse_json, read_body
from baton.router.front.http.models import default_adapter, find_model
from baton.router.front.http.observing import open_route
from baton.router.front.http.relay import Relay
from baton.router.front.http.reply import EXPOSED_HEADERS, Reply
from baton.router.front.http.resuming import PastTheEnd, Resuming, open_log
from baton.router.pool.mixes import NO_ADAPTERS
from baton.router.request.caller import Caller
from baton.router.request.request import Call
from baton.router.request.request_limits import Admission
from baton.router.request.targets import own_targets
from baton.state.store import RedisAway

T = TypeVar("T")

_COMPUTING = (*GENERATING_PATHS, *POOLING_PATHS)
_VLLM_ROUTES = re.compile(
    rf"POST (?:{'|'.join(_COMPUTING)}|/v1/messages/count_tokens|/tokenize|/detokenize)"
    r"|GET /tokenizer_info"
)
_DOCS = re.compile(r"GET /(?:docs|redoc|openapi\.json|static/swagger-ui[\w.-]*)")
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_BODY_SECONDS = 60
_INLINE_PARSE_BYTES = 1 << 18
_MAX_ID_BYTES = 512


class Gateway:
    def __init__(self, router: Router, keys: Keys) -> None:
        self.open_calls = 0
        self._router = router
        self._settings = router.settings
        self._keys = keys
        keys.on_change = lambda: router.set_callers(keys.callers)
        keys.on_change()
        self._root = ("/" + (router.settings.root_path or "").strip("/")).rstrip("/")
        self._with_cors: ASGIApp | None = None
        self._outermost: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._outermost is None and (api := self._router.pool.api):
            self._with_cors = CORSMiddleware(self._serve, expose_headers=EXPOSED_HEADERS, **api.cors)
            self._outermost = api.with_middleware(self._enter)
        await (self._outermost or self._enter)(scope, receive, send)

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root and scope["path"].startswith(f"{self._root}/"):  # some proxies strip it, and some do not
            scope = {**scope, "path": scope["path"].removeprefix(self._root)}
        from_browser = any(name == b"origin" for name, _ in scope["headers"])
        await (self._with_cors if from_browser and self._with_cors else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, closes=self._router.is_draining)
        self.open_calls += 1
        try:
            response = open_route(self._router, scope["path"], lambda: self._keys.find(dict(scope["headers"])))
            response = response or await self._route(scope, receive, reply)
        except RequestError as error:
            self._router.metrics.rejected.labels(error.status).inc()
            response = error_response(error, scope["path"])
        finally:
            self.open_calls -= 1
        if response:
            await response(scope, receive, reply.send)

    async def _route(self, scope: Scope, receive: Receive, reply: Reply) -> Response | None:
        router, route = self._router, f"{scope['method']} {scope['path']}"
        if _DOCS.fullmatch(route) and (api := router.pool.api) and api.docs:
            await api.docs({**scope, "root_path": self._root, "path": self._root + scope["path"]}, receive, reply.send)
            return None
        headers: dict[bytes, bytes] = dict(scope["headers"])
        caller = self._keys.identify(headers)
        if why := router.why_closed():
            raise RequestError(503, f"not ready: {why}")
        if _VLLM_ROUTES.fullmatch(route):
            admission = router.request_limits.admission(caller) if scope["path"] in _COMPUTING else None
            async with _admitted(admission, scope["path"], headers, reply) if admission else contextlib.nullcontext():
                await self._relay(scope, receive, reply, headers, caller)
            return None
        for pattern, handler, admin_only in routes.OWN_ROUTES:
            if found := pattern.fullmatch(route):
                if admin_only and not caller.is_admin:
                    raise RequestError(403, "this route takes the admin key")
                _, body = await self._read(receive, headers, lambda raw: parse_json(raw, self._settings))
                return await handler(routes.Asked(router, caller, found[1], body, QueryParams(scope["query_string"])))
        raise RequestError(404, f"Baton does not serve {route[:200]}; docs/api.md lists what it does")

    async def _read(
        self, receive: Receive, headers: Mapping[bytes, bytes], parse: Callable[[bytes], T]
    ) -> tuple[bytes, T]:
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                body = await read_body(receive, headers, self._settings)
        except TimeoutError:
            raise RequestError(408, f"the body did not arrive in {_BODY_SECONDS} s") from None
        return body, await asyncio.to_thread(parse, body) if len(body) > _INLINE_PARSE_BYTES else parse(body)

    async def _relay(
        self, scope: Scope, receive: Receive, reply: Reply, headers: Mapping[bytes, bytes], caller: Caller
    ) -> None:
        router, path, owned_log, resuming = self._router, scope["path"], None, None
        targets = own_targets(headers)
        raw, body = await self._read(receive, headers, lambda raw: parse_body(raw, self._settings, path))
        scope = {**scope, BODY: body}
        model = body.fields.get("model") if scope["method"] == "POST" else _model_in_query(scope)
        pool, served = find_model(router.pools, model, path, caller, must_exist=path in POOLING_PATHS)
        if not model and path in _COMPUTING and (adapter := default_adapter(router.pools, pool, caller)):
            model = body.fields["model"] = adapter
        adapters = await served.mixes.select(model, body.fields.get("lora")) if path in _COMPUTING else NO_ADAPTERS
        if path in GENERATING_PATHS:
            last_event_id = _last_event_id(headers)
            owned_log = await open_log(router, path, body.fields, headers, caller, reply.request_id)
        if owned_log:
            # vLLM would name the completion after this header, which a retry may not repeat.
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"x-request-id"]
            resuming = Resuming(
                owned_log.head.created, last_event_id, repeats_frame=b"x-stainless-stream-helper" in headers
            )
        traceparent, own_id = (headers.get(name, b"")[:_MAX_ID_BYTES] for name in (b"traceparent", b"x-request-id"))
        call = Call(
            caller,
            reply.request_id,
            body.digest,
            pool,
            adapters,
            traceparent.decode("latin-1"),
            own_id.decode(errors="replace"),
            targets,
        )
        request = await router.requests.open_resumable(call, owned_log) if owned_log else router.requests.open(call)
        reply.request_id = request.id
        if meter := request.meter:
            meter.has_max_tokens = any(body.fields.get(name) is not None for name in _MAX_TOKENS_FIELDS)
            reply.buckets["tokens"] = meter.bucket
        relay = Relay(request, scope, raw, reply.send, resuming)
        del raw, body, scope
        await relay.serve(
            served.api.app, receive, self._settings.resume_grace_seconds, self._settings.sse_keep_alive_interval
        )
        error, was_placed = request.error, request.recorder and request.recorder.record.placement
        is_refused = error is not None and error.status < 499 and not was_placed
        if error and is_refused:
            router.metrics.rejected.labels(error.status).inc()
        # With outputs added, the log would fit the client's event id at the next try.
        is_spliced = isinstance(error, PastTheEnd) and request.has_new_outputs
        if owned_log and (is_refused or is_spliced):
            with contextlib.suppress(RedisAway):
                await router.token_logs.discard(owned_log, even_if_used=is_spliced)


@contextlib.asynccontextmanager
async def _admitted(
    admission: Admission, path: str, headers: Mapping[bytes, bytes], reply: Reply
) -> AsyncIterator[None]:
    if admission.bucket:
        reply.buckets["requests"] = admission.bucket
    reply.before_end = admission.leave  # a client that has its reply must find room for its next call
    try:
        await admission.enter(headers.get(b"idempotency-key") if path in GENERATING_PATHS else None)
        yield
    finally:
        await admission.leave()


def _model_in_query(scope: Scope) -> str | None:
    return QueryParams(scope["query_string"]).get("model")


def _last_event_id(headers: Mapping[bytes, bytes]) -> int:
    value = headers.get(b"last-event-id", b"").strip() or b"0"
    if not (value.isdigit() and len(value) < 20):
        raise RequestError(400, "Last-Event-ID must be the id of an event")
    return int(value)
