"""Every route that takes a key. The probes, which take none, are in `observing.open_route`.

To add a route, write an `async def handler(call: RouteCall) -> Response` in a module of this folder, and list it below
and in docs/api.md. The gateway has checked the key by then, and it turns a RequestError into the reply.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.responses import Response

from baton.common.errors import RequestError
from baton.frontend.interface import GENERATING_PATHS, POOLING_PATHS
from baton.router.front.http.routes import (
    adapters,
    batches,
    cluster,
    files,
    inference,
    message_batches,
    models,
    requests,
    responses,
    updates,
    usage,
)
from baton.router.front.http.routes.call import RouteCall


class Route(NamedTuple):
    handler: Callable[[RouteCall], Awaitable[Response | None]]  # None if it has sent the reply itself
    admin_only: bool = False


# `{id}` stands for any text, slashes included, and the first route that fits is taken.
ROUTES = {
    **{f"POST {path}": Route(inference.run_model) for path in (*GENERATING_PATHS, *POOLING_PATHS)},
    "POST /v1/messages/count_tokens": Route(inference.pass_to_vllm),
    "POST /tokenize": Route(inference.pass_to_vllm),
    "POST /detokenize": Route(inference.pass_to_vllm),
    "GET /tokenizer_info": Route(inference.pass_to_vllm),
    "GET /v1/models": Route(models.list_all),
    "GET /v1/models/{id}": Route(models.show),
    "GET /v1/responses/{id}/input_items": Route(responses.list_input_items),
    "GET /v1/responses/{id}": Route(responses.show),
    "DELETE /v1/responses/{id}": Route(responses.delete),
    "POST /v1/files": Route(files.upload),
    "GET /v1/files": Route(files.list_all),
    "GET /v1/files/{id}/content": Route(files.content),
    "GET /v1/files/{id}": Route(files.show),
    "DELETE /v1/files/{id}": Route(files.delete),
    "POST /v1/batches": Route(batches.create),
    "GET /v1/batches": Route(batches.list_all),
    "GET /v1/batches/{id}": Route(batches.show),
    "POST /v1/batches/{id}/cancel": Route(batches.cancel),
    "POST /v1/messages/batches": Route(message_batches.create),
    "GET /v1/messages/batches": Route(message_batches.list_all),
    "GET /v1/messages/batches/{id}/results": Route(message_batches.results),
    "GET /v1/messages/batches/{id}": Route(message_batches.show),
    "POST /v1/messages/batches/{id}/cancel": Route(message_batches.cancel),
    "DELETE /v1/messages/batches/{id}": Route(message_batches.delete),
    "GET /v1/requests/{id}": Route(requests.show),
    "POST /v1/requests/{id}/cancel": Route(requests.cancel),
    "GET /v1/usage": Route(usage.show_own),
    "GET /admin/usage": Route(usage.show_all, admin_only=True),
    "GET /admin/requests/recent": Route(requests.list_recent, admin_only=True),
    "GET /admin/requests/slowest": Route(requests.list_slowest, admin_only=True),
    "GET /admin/requests/failed": Route(requests.list_failed, admin_only=True),
    "GET /admin/cluster": Route(cluster.show, admin_only=True),
    "GET /admin/targets": Route(cluster.list_scrape_targets, admin_only=True),
    "POST /admin/workers/{id}/drain": Route(cluster.drain_worker, admin_only=True),
    "POST /admin/models/{id}/update": Route(updates.update, admin_only=True),
    "POST /admin/check_transfers": Route(cluster.check_transfers, admin_only=True),
    "POST /v1/load_lora_adapter": Route(adapters.load, admin_only=True),
    "POST /v1/unload_lora_adapter": Route(adapters.unload, admin_only=True),
    "GET /lora-adapters": Route(adapters.list_all),
    "POST /lora-adapters": Route(adapters.set_default_scales, admin_only=True),
}
_PATTERNS = {re.compile("(.+)".join(map(re.escape, name.split("{id}")))): route for name, route in ROUTES.items()}


def find_route(method: str, path: str) -> tuple[Route, str]:
    """Returns the route, and what the path has in the place of `{id}`."""
    name = f"{method} {path}"
    for pattern, route in _PATTERNS.items():
        if found := pattern.fullmatch(name):
            return route, found[1] if pattern.groups else ""
    raise RequestError(404, f"Baton does not serve {name[:200]}; docs/api.md lists what it does")
