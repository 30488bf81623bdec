"""The routes that are Baton's own."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import grpc
import msgspec
from starlette.responses import JSONResponse, PlainTextResponse, Response

from baton.common.errors import RequestError
from baton.router.core import Router
from baton.router.front.http import observing, stored_responses
from baton.router.front.http.models import find_model, model_cards, not_served
from baton.router.front.transfer_check import try_transfers
from baton.router.pool.names import model_names, owners
from baton.router.pool.pool import Served
from baton.router.request.caller import Caller
from baton.state.records import Record
from baton.v1.worker_pb2 import DrainRequest


class Asked(NamedTuple):
    router: Router
    caller: Caller
    name: str  # the part of the path that varies
    body: Any
    query: Mapping[str, str]

    def served(self, model: str | None = None) -> Served:
        return find_model(self.router.pools, model or self.query.get("model"), "/", self.caller, must_exist=True)[1]


Handler = Callable[[Asked], Awaitable[Response]]


class _AdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False
    model: str | None = None


async def list_models(asked: Asked) -> Response:
    return JSONResponse({"object": "list", "data": await model_cards(asked.router.pools, asked.caller)})


async def show_model(asked: Asked) -> Response:
    for card in await model_cards(asked.router.pools, asked.caller):
        if card["id"] == asked.name:
            return JSONResponse(card)
    for pool in owners(asked.router.pools.offered, asked.name):
        if not pool.served and asked.caller.may_use(*model_names(pool), asked.name):
            raise not_served(pool)
    raise RequestError(404, f"The model `{asked.name[:256]}` does not exist.", param="model")


async def show_response(asked: Asked) -> Response:
    return await stored_responses.show(asked.router, asked.caller, asked.name, asked.query)


async def delete_response(asked: Asked) -> Response:
    return await stored_responses.delete(asked.router, asked.caller, asked.name)


async def list_input_items(asked: Asked) -> Response:
    return await stored_responses.list_input_items(asked.router, asked.caller, asked.name, asked.query)


async def show_request(asked: Asked) -> Response:
    return JSONResponse(_shown(await asked.router.requests.find_record(asked.name, asked.caller)))


async def list_requests(asked: Asked) -> Response:
    records, caller = await asked.router.records.latest(failed=asked.name == "failed"), asked.caller
    if asked.name == "slowest":
        records.sort(key=lambda record: -record.timings.get("total_seconds", 0.0))
    shown = [_shown(record) for record in records if caller.sees_all or record.caller == caller.name]
    return Response(msgspec.json.encode({"requests": shown}), media_type="application/json")


async def cancel_request(asked: Asked) -> Response:
    await asked.router.requests.cancel(asked.name, asked.caller)
    return JSONResponse({"id": asked.name}, 202)


async def show_cluster(asked: Asked) -> Response:
    return JSONResponse(observing.describe_cluster(asked.router))


async def list_targets(asked: Asked) -> Response:
    return JSONResponse(observing.scrape_targets(asked.router))


async def drain_worker(asked: Asked) -> Response:
    workers = {worker.id: worker for _, worker in observing.workers_of(asked.router)}
    if not (worker := workers.get(asked.name)):
        raise RequestError(404, f"no worker has this id; there are: {', '.join(sorted(workers))}")
    try:
        await worker.control.Drain(DrainRequest(), timeout=5, metadata=worker.metadata)
    except grpc.aio.AioRpcError as error:
        raise RequestError(503, f"worker {worker.id} does not answer: {error.code().name}") from None
    return JSONResponse({"id": worker.id, "state": "draining"}, 202)


async def check_transfers(asked: Asked) -> Response:
    return JSONResponse({"transfers": await try_transfers(asked.router)})


async def load_adapter(asked: Asked) -> Response:
    request = _adapter_request(asked.body)
    served = asked.served(request.model)
    await asked.router.pools.load_adapter(served, request.lora_name, request.lora_path, replace=request.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


async def unload_adapter(asked: Asked) -> Response:
    request = _adapter_request(asked.body)
    await asked.served(request.model).adapters.unload(request.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


async def list_adapters(asked: Asked) -> Response:
    api, adapters, _ = asked.served()
    loaded, scales = adapters.loaded, adapters.default_scales
    return JSONResponse(
        [
            {"id": number, "name": name, "path": loaded[name].path, "scale": scales.get(name, 0.0)}
            for name, number in adapters.ids.items()
            if name in loaded and asked.caller.may_use(*api.model_names, name)
        ]
    )


async def set_default_scales(asked: Asked) -> Response:
    _, adapters, mixes = asked.served()
    scales = mixes.read(asked.body)
    await mixes.mix(scales)  # refuses ranks that would fail every request
    await adapters.set_default_scales(scales)
    return JSONResponse({"success": True})


def _shown(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    fields["caller"] = fields.pop("caller_name")  # the stored `caller` is a digest
    return {name: value for name, value in fields.items() if name not in ("epoch", "version")}


def _adapter_request(body: Any) -> _AdapterRequest:
    try:
        return msgspec.convert(body, _AdapterRequest)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from None


OWN_ROUTES: tuple[tuple[re.Pattern[str], Handler, bool], ...] = (  # the last field: for admins only
    (re.compile(r"GET /v1/models()"), list_models, False),
    (re.compile(r"GET /v1/models/(.+)"), show_model, False),
    (re.compile(r"GET /v1/responses/(.+)/input_items"), list_input_items, False),
    (re.compile(r"GET /v1/responses/(.+)"), show_response, False),
    (re.compile(r"DELETE /v1/responses/(.+)"), delete_response, False),
    (re.compile(r"GET /v1/requests/(.+)"), show_request, False),
    (re.compile(r"POST /v1/requests/(.+)/cancel"), cancel_request, False),
    (re.compile(r"GET /admin/requests/(recent|slowest|failed)"), list_requests, True),
    (re.compile(r"GET /admin/cluster()"), show_cluster, True),
    (re.compile(r"GET /admin/targets()"), list_targets, True),
    (re.compile(r"POST /admin/workers/(.+)/drain"), drain_worker, True),
    (re.compile(r"POST /admin/check_transfers()"), check_transfers, True),
    (re.compile(r"POST /v1/load_lora_adapter()"), load_adapter, True),
    (re.compile(r"POST /v1/unload_lora_adapter()"), unload_adapter, True),
    (re.compile(r"GET /lora-adapters()"), list_adapters, False),
    (re.compile(r"POST /lora-adapters()"), set_default_scales, True),
)
