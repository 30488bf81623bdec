"""What `vllm serve` puts around its routes: middleware, documentation pages and logs."""

import importlib
import inspect
import logging
from typing import Any

from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.instrumentator import offline_docs
from vllm.entrypoints.serve.utils import request_logger

from baton.common.errors import StartError, one_line
from baton.common.http import WRITE_NOW
from baton.common.logs import show_requests
from baton.frontend.direct import ROUTE_MODULES
from baton.frontend.heavy_calls import in_background


class Middleware:
    """`--middleware`. The last one named sees a call first, as in vLLM."""

    def __init__(self, names: list[str], app: FastAPI) -> None:
        self._kinds = list(map(_imported, names))
        self._app = app

    def around(self, inner: ASGIApp) -> ASGIApp:
        for kind in self._kinds:
            inner = BaseHTTPMiddleware(inner, kind) if inspect.iscoroutinefunction(kind) else kind(inner)

        async def outer(scope: Scope, receive: Receive, send: Send) -> None:
            scope.pop(WRITE_NOW, None)  # it would bypass the middleware
            await inner({**scope, "app": self._app}, receive, send)

        return outer if self._kinds else inner


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise StartError(f"cannot import --middleware {name}: {one_line(error)}") from None
    if not (inspect.isclass(kind) or inspect.iscoroutinefunction(kind)):
        raise StartError(f"--middleware {name} must be a class or an async function")
    return kind


def documentation(arguments: Any) -> ASGIApp | None:
    """Returns the app for /docs and /openapi.json. It lists every route that some model could serve."""
    if arguments.disable_fastapi_docs:
        return None
    app = FastAPI(title="Baton", docs_url=None if arguments.enable_offline_docs else "/docs")
    app.state.args = arguments
    offline_docs.attach_router(app)
    for module in ROUTE_MODULES:
        app.include_router(module.router)
    return in_background(app)


def apply_log_flags(arguments: Any) -> None:
    if arguments.enable_log_requests:
        show_requests(request_logger.__name__)
    if arguments.uvicorn_log_level != "info":  # the default leaves its lines to --log-level
        logging.getLogger("uvicorn").setLevel(arguments.uvicorn_log_level.upper().replace("TRACE", "DEBUG"))
