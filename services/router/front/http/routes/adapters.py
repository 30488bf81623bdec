"""Loads and unloads LoRA adapters as vLLM does, and lists and scales them as llama.cpp does."""

import msgspec
from starlette.responses import PlainTextResponse, Response

from baton.router.front.http.model_choice import find_model
from baton.router.front.http.routes.call import RouteCall, checked, json_response
from baton.router.pool.pool import Served


class _AdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False
    model: str | None = None


async def load(call: RouteCall) -> Response:
    request = checked(await call.json(), _AdapterRequest)
    served = _served(call, request.model)
    await call.router.pools.load_adapter(served, request.lora_name, request.lora_path, replace=request.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


async def unload(call: RouteCall) -> Response:
    request = checked(await call.json(), _AdapterRequest)
    await _served(call, request.model).adapters.unload(request.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


async def list_all(call: RouteCall) -> Response:
    api, adapters, _ = _served(call)
    loaded, scales = adapters.loaded, adapters.default_scales
    return json_response(
        [
            {"id": number, "name": name, "path": loaded[name].path, "scale": scales.get(name, 0.0)}
            for name, number in adapters.ids.items()
            if name in loaded and call.caller.may_use(*api.model_names, name)
        ]
    )


async def set_default_scales(call: RouteCall) -> Response:
    body = await call.json()
    _, adapters, mixes = _served(call)
    scales = mixes.read(body)
    await mixes.mix(scales)  # refuses ranks that would fail every request
    await adapters.set_default_scales(scales)
    return json_response({"success": True})


def _served(call: RouteCall, model: str | None = None) -> Served:
    return find_model(call.router.pools, model or call.query.get("model"), "/", call.caller, must_exist=True)[1]
