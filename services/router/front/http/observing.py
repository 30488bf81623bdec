"""What an operator sees of a router: its probes, its metrics and its workers."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import JSONResponse, Response

from baton.common.service_tier import ServiceTier
from baton.common.sizes import CacheBytes
from baton.common.versions import versions
from baton.router.batches.records import TRANSITIONS, Batch, Outcome
from baton.router.core import Router
from baton.router.fleet.connection import Connection
from baton.router.metrics import Joined
from baton.router.pool.outcomes import summarize
from baton.router.pool.pool import Pool
from baton.router.request.caller import Caller
from baton.scheduling.cost import CostModel
from baton.v1.worker_pb2 import WatchResponse

_STATES = ("loading", "ready", "draining", "sleeping", "dead")


def open_route(router: Router, path: str, identify: Callable[[], Caller | None]) -> Response | None:
    """Answers the routes that need no key. Returns None for any other path."""
    match path:
        case "/live":
            return _probe(None)
        case "/ready":
            return _probe("the router is draining" if router.is_draining else None if router.pool.api else "loading")
        case "/health" | "/ping":
            return _probe(router.why_unhealthy())
        case "/metrics":
            return render_metrics(router, identify())
        case "/version":
            return JSONResponse({"version": versions().vllm, "baton": versions().baton})
        case "/load":
            tiers = (request.service_tier for request in router.requests.live.values())
            return JSONResponse({"server_load": sum(tier is not ServiceTier.FLEX for tier in tiers)})
    return None


def render_metrics(router: Router, caller: Caller | None) -> Response:
    """Only a team itself and admins see that team's series."""

    def shows_key(label: str) -> bool:
        return caller is not None and (caller.sees_all or caller.label == label)

    metrics = router.metrics
    metrics.keys_file_ok.set(not router.keys_problem)
    router.telemetry.publish_tokens()
    metrics.active.set(len(router.requests.live))
    metrics.queued.set(router.queued)
    metrics.flex_queued.set(sum(pool.flex_queue.queued + pool.held_calls[ServiceTier.FLEX] for pool in router.pools))
    metrics.redis_up.set(router.store.state == "up" if router.store.is_configured else math.nan)
    counts = Counter((pool.name, worker.report.role, _state(pool, worker)) for pool, worker in workers_of(router))
    queued: Counter[str] = Counter()
    metrics.model_info.clear()
    metrics.version_workers.clear()
    for pool in router.pools.offered:
        metrics.model_info.labels(pool.name, pool.model).set(1)
        metrics.version_workers.labels(pool.name, pool.version, pool.model).set(pool.available_workers)
        queued[pool.name] += pool.queue.queued + pool.held_calls[ServiceTier.DEFAULT]
    metrics.awaited_in_use.clear()
    for pool in (pool for pool in router.pools if pool.is_awaited):
        metrics.awaited_in_use.labels(pool.name, pool.model).set(any(each.is_in_use for each in (pool, *pool.siblings)))
    metrics.model_queued.clear()
    metrics.model_workers.clear()
    for model, count in queued.items():
        metrics.model_queued.labels(model).set(count)
    for role in ("context", "generation"):
        for state in _STATES:
            metrics.workers.labels(role, state).set(sum(counts[model, role, state] for model in queued))
            for model in queued:
                metrics.model_workers.labels(model, role, state).set(counts[model, role, state])
    _publish_backlog(router)
    vllm_series = {pool.name: pool.series for pool in router.pools.offered if pool.series}
    text = generate_latest(Joined([metrics.registry, *vllm_series.values()], shows_key))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def workers_of(router: Router) -> list[tuple[Pool, Connection]]:
    return [(pool, each) for pool in router.pools for each in sorted(pool.fleet.workers.values(), key=lambda x: x.id)]


def describe_cluster(router: Router) -> dict[str, Any]:
    routers = {member.id: member for member in (*router.routers, router.as_member())}
    models: dict[str, dict[str, Any]] = {}
    for pool in router.pools.offered:
        models.setdefault(pool.name, {"name": pool.name, "model": pool.model, "queued": 0})
        models[pool.name]["queued"] += pool.queue.queued
    versions = describe_versions(router)
    for version in versions:
        outcomes = (each.activity.get("outcomes", {}).get(version["version"]) for each in routers.values())
        version |= summarize(filter(None, outcomes))
    return {
        "model": router.pools.offered[0].model,
        "models": list(models.values()),
        "versions": versions,
        "redis": router.store.state,
        "batches": _backlog(router),
        "workers": [_describe(pool, worker) for pool, worker in workers_of(router)],
        "routers": [
            {"id": member.id, "url": member.address, "pid": member.pid}
            | {name: value for name, value in member.activity.items() if name != "outcomes"}
            for _, member in sorted(routers.items())
        ],
    }


def describe_versions(router: Router) -> list[dict[str, Any]]:
    """The versions that have workers or requests."""
    return [
        {
            "model": pool.name,
            "version": pool.version or None,
            "source": pool.model,
            "rollout": pool.rollout,
            "lineage": pool.lineage,
            "workers": pool.available_workers,
            "share": router.pools.shares([pool, *pool.siblings]).get(pool, 0.0),
            "active": len(pool.calls),
            "problem": pool.problem or next(iter(pool.fleet.refusals.values()), None),
        }
        for pool in router.pools
        if pool.calls or any(worker.state != "dead" for worker in pool.fleet.workers.values())
    ]


def scrape_targets(router: Router) -> list[dict[str, Any]]:
    """Lists the workers in the form of Prometheus's HTTP service discovery."""
    return [
        {"targets": [address], "labels": {"worker": worker.id, "model": pool.name}}
        for pool, worker in workers_of(router)
        if (address := _metrics_address(worker))
    ]


def _open_batches(router: Router) -> list[Batch]:
    return router.batches.claims.batches if router.batches else []


def _backlog(router: Router) -> dict[str, int]:
    batches = _open_batches(router)
    lines, unanswered = sum(batch.total for batch in batches), sum(batch.unanswered for batch in batches)
    return {"open": len(batches), "lines": lines, "unanswered_lines": unanswered}


def _publish_backlog(router: Router) -> None:
    metrics = router.metrics
    metrics.batches.clear()
    metrics.batch_backlog.clear()
    for pool in router.pools.offered:
        metrics.batch_backlog.labels(pool.name)  # each series starts at 0
        metrics.promoted_lines.labels(pool.name)
        for status in TRANSITIONS:
            metrics.batches.labels(pool.name, status)
        for outcome in Outcome:
            metrics.batch_lines.labels(pool.name, outcome)
    for batch in _open_batches(router):
        metrics.batches.labels(batch.model or "", batch.status).inc()
        metrics.batch_backlog.labels(batch.model or "").inc(batch.unanswered)


def _probe(why_not: str | None) -> Response:
    return JSONResponse(
        {"status": "unavailable", "reason": why_not} if why_not else {"status": "ok"}, 503 if why_not else 200
    )


def _metrics_address(worker: Connection) -> str | None:
    return f"{worker.address.rpartition(':')[0]}:{worker.report.http_port}" if worker.report.http_port else None


def _refusal(pool: Pool, worker: Connection) -> str | None:
    return pool.fleet.refusals.get(worker) or (None if pool.is_proven else pool.problem)


def _state(pool: Pool, worker: Connection) -> str:
    """A worker is ready when this router would give it work."""
    if worker.state != "ready" or (pool.is_proven and worker.load.view.slot in pool.fleet.usable):
        return worker.state
    return "dead" if _refusal(pool, worker) else "loading"


def _describe_group(report: WatchResponse) -> dict[str, Any] | None:
    group, in_lock_step = report.group, bool(report.info.lock_step_id) if report.HasField("info") else None
    return (
        {"id": group.id, "rank": group.rank, "size": group.size, "in_lock_step": in_lock_step} if group.size else None
    )


def _describe(pool: Pool, worker: Connection) -> dict[str, Any]:
    report = worker.report
    cache = CacheBytes.of(report.info, report.stats)
    return {
        "id": worker.id,
        "model": pool.name,
        "version": report.version or None,
        "tasks": list(report.info.pooling_tasks) or ["generate"] * report.HasField("info"),
        "role": report.role or None,
        "group": _describe_group(report),
        "state": _state(pool, worker),
        "phase": report.phase or None,
        "loading_seconds": report.loading_seconds,
        "pid": report.pid or None,
        "address": worker.address,
        "metrics_address": _metrics_address(worker),
        "refused": _refusal(pool, worker),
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
        "pace_seconds": report.stats.pace_seconds,
        "noise": report.stats.noise,
        "cost": asdict(CostModel.from_proto(report.cost)),
    }
