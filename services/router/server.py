"""One router process, from its first listening socket to the end of its drain."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import sys

from starlette.types import Receive, Scope, Send

from baton.common.errors import RequestError, StartError
from baton.common.http import IDLE_SECONDS, serving_http
from baton.common.network import is_loopback, listen, listen_unix
from baton.common.rpc import RpcServer
from baton.common.tasks import Tasks, wait_at_most, wait_until
from baton.frontend.interface import GENERATING_PATHS, POOLING_PATHS
from baton.router.batches.shared import Shared
from baton.router.core import Router
from baton.router.front.http.auth import Keys
from baton.router.front.http.batch_lines import send_line
from baton.router.front.http.gateway import Gateway
from baton.router.front.http.observing import describe_versions, open_route, render_metrics
from baton.router.front.http.routes.call import json_response
from baton.router.front.rpc.inference import InferenceService, key_check
from baton.router.front.tls import FrontTls
from baton.router.front.version_test import keep_testing_versions

logger = logging.getLogger(__name__)

# One engine step makes thousands of objects that die with the next. Python's 700 would collect them all in vain.
_YOUNG_OBJECTS = 50_000
# Python's switch interval. While another thread is busy, the main loop waits this long after each system call.
_TURN_SECONDS = 0.0005


async def serve_router(router: Router, stop: asyncio.Event, process: int = 0) -> None:
    """Answers probes from the first moment, and returns once drained."""
    settings, keys, tasks = router.settings, Keys(router.settings), Tasks()
    gateway, tls = Gateway(router, keys), FrontTls(settings) if settings.ssl_certfile else None
    if not (settings.needs_keys or (tls and tls.checks_clients) or is_loopback(settings.host)):
        logger.warning("Listening beyond loopback without --api-key: anyone who can connect can use the model")
    if not (settings.redis or settings.workers or settings.workers_file):
        raise StartError("a router finds its workers through --redis or --workers; give one of them")
    if settings.workers_file and not os.access(settings.workers_file, os.R_OK):
        raise StartError(f"cannot read --workers-file {settings.workers_file}")
    shared = settings.processes > 1
    rpc = RpcServer(
        check=key_check(keys) if settings.needs_keys else None,
        on_refusal=lambda: router.metrics.rejected.labels(401).inc(),
        max_message_bytes=settings.max_body_size,
        shared_port=shared,
        idle_seconds=IDLE_SECONDS,
    )
    InferenceService(gateway, tasks, settings).add_to(rpc.server)

    async def serve_metrics(scope: Scope, receive: Receive, send: Send) -> None:
        caller = keys.find(dict(scope["headers"]))
        await (open_route(router, scope["path"], lambda: caller) or render_metrics(router, caller))(
            scope, receive, send
        )

    async def tell_supervisor(scope: Scope, receive: Receive, send: Send) -> None:
        apis = [pool.api for pool in router.pools if pool.api]
        paths = [path for path in (*GENERATING_PATHS, *POOLING_PATHS) if any(api.serves(path) for api in apis)]
        state = {"reason": router.why_unhealthy(), "paths": paths, "versions": describe_versions(router)}
        await json_response(state | {"traffic": router.pools.traffic})(scope, receive, send)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)
        stack.push_async_callback(tasks.close)
        listener = listen_unix(settings.uds) if settings.uds else listen(settings.host, settings.port, shared=shared)
        await stack.enter_async_context(serving_http(gateway, listener, tls.context if tls else None))
        if settings.metrics_port:
            listener = listen(settings.host, settings.metrics_port + process)
            await stack.enter_async_context(serving_http(serve_metrics, listener))
        if settings.probe_socket:
            listener = listen_unix(f"\0{settings.probe_socket}{process}")
            await stack.enter_async_context(serving_http(tell_supervisor, listener))
        await rpc.start(settings.host, settings.grpc_port, [InferenceService.name], tls.credentials if tls else None)
        stack.push_async_callback(rpc.server.stop, 1)
        tasks.supervise(keys.keep_rereading)
        tasks.supervise(lambda: keep_testing_versions(router, tasks))
        batches = tasks.supervise(lambda: _run_batches(router, keys))

        loading = asyncio.create_task(router.pools.load_first())
        stack.callback(loading.cancel)
        while not await wait_at_most(stop, 0.5 if router.pool.api else 0.05):
            if not router.pool.api and loading.done():
                router.start(loading.result())
                gc.freeze()  # or every full collection walks vLLM's modules, and stalls every stream
                gc.set_threshold(_YOUNG_OBJECTS)
                sys.setswitchinterval(_TURN_SECONDS)
            if tls:
                tls.refresh()
            router.keys_problem = keys.problem
            await rpc.set_serving(router.why_unhealthy() is None)
        router.is_draining = True
        await rpc.set_serving(False)
        tasks.spawn(rpc.server.stop(settings.drain_seconds + 1))  # its GOAWAY sends new calls to other routers
        batches.cancel()  # other routers go on with them
        await _drain(router, gateway)
        await asyncio.wait([batches])


async def _run_batches(router: Router, keys: Keys) -> None:
    if not (batches := router.batches):
        return
    while router.why_closed():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    shared = Shared(
        router.id,
        router.settings.max_body_size,
        batches.storage,
        batches.files,
        router.pools,
        router.metrics,
        router.ledger if router.store.is_configured else None,
        keys.named,
        functools.partial(send_line, router),
    )
    await batches.claims.keep_claiming(shared)


async def _drain(router: Router, gateway: Gateway) -> None:
    if gateway.open_calls:
        logger.info("Draining %d calls", gateway.open_calls)
    if not await wait_until(lambda: not gateway.open_calls, router.settings.drain_seconds):
        for request in list(router.requests.live.values()):
            request.end(RequestError(503, "the router has shut down; a request with an Idempotency-Key can resume"))
        await wait_until(lambda: not gateway.open_calls, 1)
