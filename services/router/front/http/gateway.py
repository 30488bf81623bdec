"""Where every HTTP call enters a router: middleware, CORS, the key, and then the route's handler."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.common.errors import RequestError
from baton.router.core import Router
from baton.router.front.http.auth import Keys
from baton.router.front.http.errors import error_response
from baton.router.front.http.observing import open_route
from baton.router.front.http.reply import EXPOSED_HEADERS, Reply
from baton.router.front.http.routes.call import RouteCall
from baton.router.front.http.routes.table import find_route

_DOCS = re.compile(r"/(?:docs|redoc|openapi\.json|static/swagger-ui[\w.-]*)")


class Gateway:
    def __init__(self, router: Router, keys: Keys) -> None:
        self.open_calls = 0
        self._router = router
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
        router, method, path = self._router, scope["method"], scope["path"]
        if method == "GET" and _DOCS.fullmatch(path) and (api := router.pool.api) and api.docs:
            await api.docs({**scope, "root_path": self._root, "path": self._root + path}, receive, reply.send)
            return None
        headers: dict[bytes, bytes] = dict(scope["headers"])
        caller = self._keys.identify(headers)
        if why := router.why_closed():
            raise RequestError(503, f"not ready: {why}")
        route, path_id = find_route(method, path)
        if route.admin_only and not caller.is_admin:
            raise RequestError(403, "this route takes the admin key")
        return await route.handler(RouteCall(router, caller, path_id, headers, scope, receive, reply))
