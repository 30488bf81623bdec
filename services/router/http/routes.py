"""The routes that are Baton's own."""

import math
from dataclasses import asdict
from typing import Any

import grpc
import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import JSONResponse, PlainTextResponse, Response

from baton.common.cost import CostModel
from baton.common.errors import RequestError
from baton.common.sizes import CacheBytes
from baton.router.core import Router
from baton.router.exchange import Caller
from baton.router.link import Link
from baton.router.transfer_check import try_transfers
from baton.state.records import Record
from baton.v1.worker_pb2 import DrainRequest

_STATES = ("loading", "ready", "draining", "sleeping", "dead")


class _AdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False


def probe(why_not: str | None) -> Response:
    return JSONResponse(
        {"status": "unavailable", "reason": why_not} if why_not else {"status": "ok"}, 503 if why_not else 200
    )


def render_metrics(router: Router) -> Response:
    metrics, links = router.metrics, router.fleet.links.values()
    router.books.publish_tokens()
    metrics.active.set(len(router.exchanges))
    metrics.queued.set(router.flow.admission.queued)
    metrics.redis_up.set(router.store.is_up if router.store.is_configured else math.nan)
    for role in ("context", "generation"):
        for state in _STATES:
            count = sum(link.report.role == role and _state(router, link) == state for link in links)
            metrics.workers.labels(role, state).set(count)
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def show_request(router: Router, caller: Caller, request_id: str, fields: dict[str, Any]) -> Response:
    return JSONResponse(_shown(await router.find_record(request_id, caller)))


async def list_requests(router: Router, caller: Caller, kind: str, fields: dict[str, Any]) -> Response:
    records = await router.records.latest(failed=kind == "failed")
    if kind == "slowest":
        records.sort(key=lambda record: -record.timings.get("total_seconds", 0.0))
    shown = [_shown(record) for record in records if caller.sees_all or record.caller == caller.name]
    return Response(msgspec.json.encode({"requests": shown}), media_type="application/json")


async def cancel_request(router: Router, caller: Caller, request_id: str, fields: dict[str, Any]) -> Response:
    await router.cancel(request_id, caller)
    return JSONResponse({"id": request_id}, 202)


async def show_cluster(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    routers = {member.id: member for member in (*router.routers, router.as_member())}
    store = router.store
    return JSONResponse(
        {
            "model": router.settings.model,
            "redis": "off" if not store.is_configured else "up" if store.is_up else "away",
            "workers": [_describe(router, link) for link in sorted(router.fleet.links.values(), key=lambda x: x.id)],
            "routers": [
                {"id": member.id, "url": member.address, "pid": member.pid, **member.activity}
                for _, member in sorted(routers.items())
            ],
        }
    )


async def drain_worker(router: Router, caller: Caller, worker_id: str, fields: dict[str, Any]) -> Response:
    link = _find_worker(router, worker_id)
    try:
        await link.control.Drain(DrainRequest(), timeout=5, metadata=link.metadata)
    except grpc.aio.AioRpcError as error:
        raise RequestError(503, f"worker {worker_id} does not answer: {error.code().name}") from None
    return JSONResponse({"id": worker_id, "state": "draining"}, 202)


async def check_transfers(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    return JSONResponse({"transfers": await try_transfers(router)})


async def load_adapter(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    request = _adapter_request(fields)
    assert router.adapters
    await router.adapters.load(request.lora_name, request.lora_path, replace=request.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


async def unload_adapter(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    request = _adapter_request(fields)
    assert router.adapters
    await router.adapters.unload(request.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


def _shown(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    return {name: value for name, value in fields.items() if name not in ("caller", "epoch", "version")}


def _adapter_request(fields: dict[str, Any]) -> _AdapterRequest:
    try:
        return msgspec.convert(fields, _AdapterRequest)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from None


def _find_worker(router: Router, worker_id: str) -> Link:
    links = router.fleet.links.values()
    for link in links:
        if link.id == worker_id:
            return link
    raise RequestError(404, f"no worker has this id; there are: {', '.join(sorted(link.id for link in links))}")


def _state(router: Router, link: Link) -> str:
    """A worker is ready when this router would give it work."""
    if link.state != "ready" or link.load.view.slot in router.fleet.usable:
        return link.state
    return "dead" if link in router.fleet.refusals else "loading"


def _describe(router: Router, link: Link) -> dict[str, Any]:
    report = link.report
    cache = CacheBytes.of(report.info, report.stats)
    return {
        "id": link.id,
        "role": report.role or None,
        "state": _state(router, link),
        "phase": report.phase or None,
        "loading_seconds": report.loading_seconds,
        "pid": report.pid or None,
        "address": link.address,
        "refused": router.fleet.refusals.get(link),
        "set_aside": not link.load.view.can_transfer,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "preempted": report.stats.preempted,
        "held_handles": report.held_handles,
        "reserved_streams": link.load.own.streams,
        "kv_mode": "dynamic" if cache.dynamic else "static",
        "kv_used_bytes": cache.used,
        "kv_committed_bytes": cache.committed,
        "kv_total_bytes": cache.total,
        "kv_total_tokens": report.info.kv_total_tokens,
        "block_size": report.info.fingerprint.block_size,
        "max_streams": report.info.max_streams,
        "gap_target_seconds": report.stats.gap_target_seconds,
        "cost": asdict(CostModel.from_proto(report.cost)),
    }
