"""A worker's Prometheus series. vLLM's own follow them on /metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from baton.common.metrics import SECONDS_BUCKETS, never_fails
from baton.v1.types_pb2 import Usage


class WorkerMetrics:
    """Every series has the label `role`."""

    def __init__(self, role: str, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        self.role = role
        ProcessCollector(registry=registry)

        def counter(name: str, help: str) -> Counter:
            return Counter(name, help, ["role"], registry=registry).labels(role)

        def gauge(name: str, help: str) -> Gauge:
            return Gauge(name, help, ["role"], registry=registry).labels(role)

        Gauge("baton_worker_info", "1, with the model", ["role", "model"], registry=registry).labels(role, model).set(1)
        self.kv_used = gauge("baton_kv_cache_used_bytes", "Cache that requests and handles hold, flex work aside")
        self.kv_flex = gauge("baton_kv_cache_flex_bytes", "Cache that only flex requests hold")
        self.kv_total = gauge("baton_kv_cache_total_bytes", "Size of a static cache, or the cap of a dynamic one")
        self.kv_committed = gauge("baton_kv_cache_committed_bytes", "Memory that the cache really takes")
        self.kv_held = gauge("baton_kv_cache_held_bytes", "Cache held for transfer")
        self.kv_dynamic = gauge("baton_kv_cache_dynamic", "1 for a dynamic cache, 0 for a static one")
        self.held_handles = gauge("baton_held_handles", "Handles that wait to be read")
        self.running = gauge("baton_running_requests", "Choices that the engine is running")
        self.waiting = gauge("baton_waiting_requests", "Choices in the engine's queue")
        self.flex = gauge("baton_flex_choices", "Choices of flex requests in the engine, running or waiting")
        self.queued_prefill = gauge("baton_queued_prefill_seconds", "Predicted time of the prefill still to do")
        self.reserved_room = gauge("baton_reserved_room_ratio", "Share of the room that routers have reserved")
        self.sleeping = gauge("baton_sleeping", "1 while the worker sleeps")
        self._prefix_queries = counter("baton_prefix_cache_query_tokens", "Prompt tokens looked up in the prefix cache")
        self._prefix_hits = counter("baton_prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache")
        self._transfer_bytes = counter("baton_kv_transfer_bytes", "KV read from other workers")
        self.expired_handles = counter("baton_expired_handles", "Handles whose lease ran out")
        self._transfer_seconds = Histogram(
            "baton_kv_transfer_seconds", "Time of one KV read", ["role"], buckets=SECONDS_BUCKETS, registry=registry
        ).labels(role)
        labels = ["role", "tier"]
        self.tier_used = Gauge("baton_kv_tier_used_bytes", "What a cache tier holds", labels, registry=registry)
        self.tier_total = Gauge("baton_kv_tier_total_bytes", "Size of a cache tier", labels, registry=registry)
        self._jobs = Counter("baton_jobs", "Jobs by how they ended", ["role", "phase", "outcome"], registry=registry)

    @never_fails
    def count_usage(self, usage: Usage, bytes_per_token: int) -> None:
        self._prefix_queries.inc(usage.cached_tokens + usage.transferred_tokens + usage.computed_tokens)
        self._prefix_hits.inc(usage.cached_tokens)
        if read := usage.transferred_tokens + usage.pulled_tokens:
            self._transfer_bytes.inc(read * bytes_per_token)
            self._transfer_seconds.observe(usage.transfer_seconds)

    @never_fails
    def count_job(self, phase: str, outcome: str) -> None:
        self._jobs.labels(self.role, phase, outcome).inc()
