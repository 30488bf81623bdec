"""The routes that vLLM's handlers answer. Here a call finds its model and becomes a request."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Mapping

from starlette.types import Send

from baton.common.errors import RequestError
from baton.common.service_tier import asked_tier
from baton.frontend.interface import BODY, GENERATING_PATHS, POOLING_PATHS, Body
from baton.router.core import Router
from baton.router.front.http.conversation import conversation_point
from baton.router.front.http.limits import parse_body
from baton.router.front.http.model_choice import default_adapter, find_versions, served_for
from baton.router.front.http.relay import Relay
from baton.router.front.http.resuming import PastTheEnd, Resuming, last_event_id, open_log
from baton.router.front.http.routes.call import RouteCall
from baton.router.front.http.tier_echo import echoing
from baton.router.front.http.version_choice import choose_version
from baton.router.pool.mixes import NO_ADAPTERS
from baton.router.pool.pool import Served
from baton.router.request.request import Call, Request, StartOver
from baton.router.request.targets import own_targets
from baton.state.records import Record
from baton.state.store import RedisAway

_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_MAX_ID_BYTES = 512
_MOST_STARTS = 3


async def run_model(call: RouteCall) -> None:
    """Counts the call against its team's requests a minute and requests at once."""
    if not (admission := call.router.request_limits.admission(call.caller, leaves_half=call.leaves_half)):
        return await pass_to_vllm(call)
    if admission.bucket:
        call.reply.buckets["requests"] = admission.bucket
    call.reply.before_end = admission.leave  # a client that has its reply must find room for its next call
    try:
        await admission.enter(call.headers.get(b"idempotency-key") if call.scope["path"] in GENERATING_PATHS else None)
        return await pass_to_vllm(call)
    finally:
        await admission.leave()


async def pass_to_vllm(call: RouteCall) -> None:
    parse = functools.partial(parse_body, path=call.scope["path"])
    # No variable here has the body, since a long stream should not keep it.
    request, relay, served = await _open(call, *await call.read(parse), None, may_start_over=True)
    for starts in itertools.count(2):
        await relay.serve(served.api.app, call.receive)
        if not isinstance(request.error, StartOver):
            break
        assert relay.body_to_repeat is not None and request.recorder
        raw, record = relay.body_to_repeat, request.recorder.record
        body = await asyncio.to_thread(parse, raw, call.router.settings)  # the handler may have changed its fields
        request, relay, served = await _open(call, raw, body, record, may_start_over=starts < _MOST_STARTS)
    if request.error:
        await _after_error(call.router, request, request.error)


async def _open(
    call: RouteCall, raw: bytes, body: Body, earlier: Record | None, *, may_start_over: bool
) -> tuple[Request, Relay, Served]:
    """`earlier` is the record of a request that starts over, as its version has been replaced."""
    router, caller, headers, path = call.router, call.caller, call.headers, call.scope["path"]
    targets = own_targets(headers)
    scope = {**call.scope, BODY: body}
    if call.line:
        call.line.adjust(body.fields, path)

    model = body.fields.get("model") if scope["method"] == "POST" else call.query.get("model")
    tier = asked_tier(body.fields.get("service_tier")).capped_by(caller.service_tier)
    pool = await choose_version(
        router.pools,
        functools.partial(find_versions, router.pools, model, path, caller, must_exist=path in POOLING_PATHS),
        functools.partial(conversation_point, router, caller, body.fields),
        tier,
        call.receive,
    )
    served, adapters = served_for(pool, path), NO_ADAPTERS
    if path in GENERATING_PATHS or path in POOLING_PATHS:
        if not model and (adapter := default_adapter(router.pools, pool, caller)):
            model = body.fields["model"] = adapter
        adapters = await served.mixes.select(model, body.fields.get("lora"))

    log = resuming = None
    if path in GENERATING_PATHS:
        seen_events = last_event_id(headers)
        if log := await open_log(router, path, body.fields, headers, caller, call.reply.request_id, tier):
            tier = log.head.service_tier
            pool = next((each for each in pool.siblings if each.version == log.model_version and each.served), pool)
            served = served_for(pool, path)
            # vLLM would name the completion after this header, which a retry may not repeat.
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"x-request-id"]
            resuming = Resuming(log, pool.version, seen_events, repeats_frame=b"x-stainless-stream-helper" in headers)

    kept = Call(
        caller,
        call.reply.request_id,
        body.digest,
        pool,
        adapters,
        *_tracing_ids(headers),
        targets,
        tier,
        leaves_half=call.leaves_half,
        is_counted=not call.line,
    )
    request = await router.requests.open_resumable(kept, log) if log else router.requests.open(kept, earlier)
    call.reply.request_id = request.id
    if call.line:
        call.line.follow(request)
    if meter := request.meter:
        meter.has_max_tokens = any(body.fields.get(name) is not None for name in _MAX_TOKENS_FIELDS)
        call.reply.buckets["tokens"] = meter.bucket

    send: Send = call.reply.send
    if path in GENERATING_PATHS or path in POOLING_PATHS:
        send = echoing(request.service_tier, body.fields, scope, send)
    relay = Relay(request, router.settings, scope, raw, send, resuming, may_start_over=may_start_over)
    return request, relay, served


def _tracing_ids(headers: Mapping[bytes, bytes]) -> tuple[str, str]:
    traceparent, own_id = (headers.get(name, b"")[:_MAX_ID_BYTES] for name in (b"traceparent", b"x-request-id"))
    return traceparent.decode("latin-1"), own_id.decode(errors="replace")


async def _after_error(router: Router, request: Request, error: RequestError) -> None:
    """Counts a refusal, and frees an Idempotency-Key whose log must not be continued."""
    is_refused = error.status < 499 and not (request.recorder and request.recorder.record.placement)
    if is_refused:
        router.metrics.rejected.labels(error.status).inc()
    # The log now has new outputs, so a retry with the same event id would get the end of a different answer.
    is_spliced = isinstance(error, PastTheEnd) and request.has_new_outputs
    if request.owned_log and (is_refused or is_spliced):
        with contextlib.suppress(RedisAway):
            await router.token_logs.discard(request.owned_log, even_if_used=is_spliced)
