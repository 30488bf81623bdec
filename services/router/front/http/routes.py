"""The routes that are Baton's own."""

import math
from dataclasses import asdict
from typing import Any

import grpc
import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import JSONResponse, PlainTextResponse, Response

from baton.common.errors import RequestError
from baton.common.sizes import CacheBytes
from baton.router.core import Router
from baton.router.fleet.connection import Connection
from baton.router.front.transfer_check import try_transfers
from baton.router.request.request import Caller
from baton.scheduling.cost import CostModel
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
    metrics, workers = router.metrics, router.pool.fleet.workers.values()
    router.telemetry.publish_tokens()
    metrics.active.set(len(router.requests.live))
    metrics.queued.set(router.pool.queue.queued)
    metrics.redis_up.set(router.store.is_up if router.store.is_configured else math.nan)
    for role in ("context", "generation"):
        for state in _STATES:
            count = sum(worker.report.role == role and _state(router, worker) == state for worker in workers)
            metrics.workers.labels(role, state).set(count)
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def show_request(router: Router, caller: Caller, request_id: str, fields: dict[str, Any]) -> Response:
    return JSONResponse(_shown(await router.requests.find_record(request_id, caller)))


async def list_requests(router: Router, caller: Caller, kind: str, fields: dict[str, Any]) -> Response:
    records = await router.records.latest(failed=kind == "failed")
    if kind == "slowest":
        records.sort(key=lambda record: -record.timings.get("total_seconds", 0.0))
    shown = [_shown(record) for record in records if caller.sees_all or record.caller == caller.name]
    return Response(msgspec.json.encode({"requests": shown}), media_type="application/json")


async def cancel_request(router: Router, caller: Caller, request_id: str, fields: dict[str, Any]) -> Response:
    await router.requests.cancel(request_id, caller)
    return JSONResponse({"id": request_id}, 202)


async def show_cluster(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    routers = {member.id: member for member in (*router.routers, router.as_member())}
    store = router.store
    return JSONResponse(
        {
            "model": router.settings.model,
            "redis": "off" if not store.is_configured else "up" if store.is_up else "away",
            "workers": [
                _describe(router, worker) for worker in sorted(router.pool.fleet.workers.values(), key=lambda x: x.id)
            ],
            "routers": [
                {"id": member.id, "url": member.address, "pid": member.pid, **member.activity}
                for _, member in sorted(routers.items())
            ],
        }
    )


async def drain_worker(router: Router, caller: Caller, worker_id: str, fields: dict[str, Any]) -> Response:
    worker = _find_worker(router, worker_id)
    try:
        await worker.control.Drain(DrainRequest(), timeout=5, metadata=worker.metadata)
    except grpc.aio.AioRpcError as error:
        raise RequestError(503, f"worker {worker_id} does not answer: {error.code().name}") from None
    return JSONResponse({"id": worker_id, "state": "draining"}, 202)


async def check_transfers(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    return JSONResponse({"transfers": await try_transfers(router)})


async def load_adapter(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    request = _adapter_request(fields)
    assert router.pool.adapters
    await router.pool.adapters.load(request.lora_name, request.lora_path, replace=request.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


async def unload_adapter(router: Router, caller: Caller, name: str, fields: dict[str, Any]) -> Response:
    request = _adapter_request(fields)
    assert router.pool.adapters
    await router.pool.adapters.unload(request.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


def _shown(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    return {name: value for name, value in fields.items() if name not in ("caller", "epoch", "version")}


def _adapter_request(fields: dict[str, Any]) -> _AdapterRequest:
    try:
        return msgspec.convert(fields, _AdapterRequest)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from None


def _find_worker(router: Router, worker_id: str) -> Connection:
    workers = router.pool.fleet.workers.values()
    for worker in workers:
        if worker.id == worker_id:
            return worker
    raise RequestError(404, f"no worker has this id; there are: {', '.join(sorted(worker.id for worker in workers))}")


def _state(router: Router, worker: Connection) -> str:
    """A worker is ready when this router would give it work."""
    if worker.state != "ready" or worker.load.view.slot in router.pool.fleet.usable:
        return worker.state
    return "dead" if worker in router.pool.fleet.refusals else "loading"


def _describe(router: Router, worker: Connection) -> dict[str, Any]:
    report = worker.report
    cache = CacheBytes.of(report.info, report.stats)
    return {
        "id": worker.id,
        "role": report.role or None,
        "state": _state(router, worker),
        "phase": report.phase or None,
        "loading_seconds": report.loading_seconds,
        "pid": report.pid or None,
        "address": worker.address,
        "refused": router.pool.fleet.refusals.get(worker),
        "set_aside": not worker.load.view.can_transfer,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "preempted": report.stats.preempted,
        "held_handles": report.held_handles,
        "reserved_streams": worker.load.own.streams,
        "kv_mode": "dynamic" if cache.dynamic else "static",
        "kv_used_bytes": cache.used,
        "kv_committed_bytes": cache.committed,
        "kv_total_bytes": cache.total,
        "kv_total_tokens": report.info.kv_total_tokens,
        "kv_tiers": {
            tier.name: {"used_bytes": tier.used_bytes, "total_bytes": tier.total_bytes} for tier in cache.tiers
        },
        "block_size": report.info.fingerprint.block_size,
        "max_streams": report.info.max_streams,
        "gap_target_seconds": report.stats.gap_target_seconds,
        "cost": asdict(CostModel.from_proto(report.cost)),
    }
