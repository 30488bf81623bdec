"""One router process, from its first listening socket to the end of its drain."""

import asyncio
import contextlib
import gc
import logging
import ssl
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import grpc
from starlette.types import Receive, Scope, Send

from baton.common.errors import RequestError, StartError, one_line
from baton.common.http import IDLE_SECONDS, serving_http
from baton.common.network import is_loopback, listen
from baton.common.rpc import RpcServer
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks, wait_at_most, wait_until
from baton.frontend.interface import ApiLayer
from baton.router.core import Router
from baton.router.front.http.gateway import Gateway
from baton.router.front.http.routes import render_metrics
from baton.router.front.rpc.inference import InferenceService

logger = logging.getLogger(__name__)

# One engine step makes thousands of objects that die with the next. Python's 700 would collect them all in vain.
_YOUNG_OBJECTS = 50_000
# While a thread does a heavy call's work, the loop waits this long after each of its system calls.
_TURN_SECONDS = 0.0005


async def serve_router(router: Router, load_api: Callable[[], ApiLayer], stop: asyncio.Event, process: int = 0) -> None:
    """Answers probes from the first moment, and returns once drained."""
    settings, gateway, tasks = router.settings, Gateway(router), Tasks()
    if not (settings.api_key or is_loopback(settings.host)):
        logger.warning("Listening beyond loopback without --api-key: anyone who can connect can use the model")
    if not (settings.redis or settings.workers):
        raise StartError("a router finds its workers through --redis or --workers; give one of them")
    shared, credentials = settings.processes > 1, _credentials(settings)
    rpc = RpcServer(max_message_bytes=settings.max_body_size, shared_port=shared, idle_seconds=IDLE_SECONDS)
    InferenceService(gateway, tasks, settings).add_to(rpc.server)

    async def serve_metrics(scope: Scope, receive: Receive, send: Send) -> None:
        await render_metrics(router)(scope, receive, send)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)
        stack.push_async_callback(tasks.close)
        tls = {"ssl_certfile": settings.ssl_certfile, "ssl_keyfile": settings.ssl_keyfile}
        await stack.enter_async_context(
            serving_http(gateway, listen(settings.host, settings.port, shared=shared), **tls)
        )
        if settings.metrics_port:
            listener = listen(settings.host, settings.metrics_port + process)
            await stack.enter_async_context(serving_http(serve_metrics, listener))
        await rpc.start(settings.host, settings.grpc_port, [InferenceService.name], credentials)
        stack.push_async_callback(rpc.server.stop, 1)

        loading = _in_thread(load_api)
        while not await wait_at_most(stop, 0.5 if router.pool.api else 0.05):
            if not router.pool.api and loading.done():
                router.start(loading.result())
                gc.freeze()  # or every full collection walks vLLM's modules, and stalls every stream
                gc.set_threshold(_YOUNG_OBJECTS)
                sys.setswitchinterval(_TURN_SECONDS)
            await rpc.set_serving(router.why_unhealthy() is None)
        router.is_draining = True
        await rpc.set_serving(False)
        tasks.spawn(rpc.server.stop(settings.drain_seconds + 1))  # its GOAWAY sends new calls to other routers
        await _drain(router, gateway)


async def _drain(router: Router, gateway: Gateway) -> None:
    if gateway.open_calls:
        logger.info("Draining %d calls", gateway.open_calls)
    if not await wait_until(lambda: not gateway.open_calls, router.settings.drain_seconds):
        for request in list(router.requests.live.values()):
            request.end(RequestError(503, "the router has shut down; a request with an Idempotency-Key can resume"))
        await wait_until(lambda: not gateway.open_calls, 1)


def _in_thread(load_api: Callable[[], ApiLayer]) -> Future[ApiLayer]:
    """A daemon thread, which a stop signal need not wait for."""
    future: Future[ApiLayer] = Future()

    def load() -> None:
        try:
            future.set_result(load_api())
        except BaseException as error:
            logger.debug("The API layer did not load", exc_info=True)
            future.set_exception(StartError(one_line(error)))

    threading.Thread(target=load, daemon=True).start()
    return future


def _credentials(settings: RouterSettings) -> grpc.ServerCredentials | None:
    if not (settings.ssl_certfile or settings.ssl_keyfile):
        return None
    if not (settings.ssl_certfile and settings.ssl_keyfile):
        raise StartError("TLS needs both --ssl-certfile and --ssl-keyfile")
    try:
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        raise StartError(f"cannot use --ssl-certfile with --ssl-keyfile: {error}") from None
    pair = Path(settings.ssl_keyfile).read_bytes(), Path(settings.ssl_certfile).read_bytes()
    return grpc.ssl_server_credentials([pair])
