"""The router's Prometheus series."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from baton.common.metrics import KV_SOURCES, SecondsHistogram
from baton.router.fleet.failure import CAUSES
from baton.state.records import FINAL_STATES, LIVE_STATES


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, registry=registry)

        def seconds(name: str, help: str) -> SecondsHistogram:
            registry.register(histogram := SecondsHistogram(name, help))
            return histogram

        self.requests = counter("baton_requests", "Requests by how and in which phase they ended", "outcome", "phase")
        self.rejected = counter("baton_rejected_requests", "Requests refused before any work", "status")
        self.placements = counter("baton_placements", "Placements by their reason", "reason")
        self.recoveries = counter("baton_recoveries", "Moves of a request to another worker", "cause")
        self.prompt_tokens = counter("baton_prompt_tokens", "Prompt tokens of requests that got a first token")
        self.prompt_sources = counter("baton_prompt_kv_tokens", "Prompt tokens by where their KV came from", "source")
        self.output_tokens = counter("baton_output_tokens", "Tokens generated")
        self.recomputed_tokens = counter("baton_recomputed_tokens", "Tokens whose KV was computed a second time")
        self.preemptions = counter("baton_preemptions", "Times that a stream lost its cache blocks to others")
        self.targets_missed = counter("baton_targets_missed", "Requests that missed a latency target", "target")
        self.dropped_records = counter("baton_dropped_records", "Request records lost while Redis was away")
        self.first_token = seconds("baton_time_to_first_token_seconds", "From arrival to the first token")
        self.token_gap = seconds("baton_token_gap_seconds", "Between two outputs of one request")
        self.active = gauge("baton_active_requests", "Requests in this router")
        self.queued = gauge("baton_queued_requests", "Requests that wait in this router for room")
        self.workers = gauge("baton_workers", "Workers that this router sees", "role", "state")
        self.redis_up = gauge("baton_redis_up", "1 while Redis answers")

        # A series that starts at 0 lets `increase` see its first event.
        for outcome in (*FINAL_STATES, "rejected"):
            for phase in LIVE_STATES:
                self.requests.labels(outcome, phase)
        for target in ("first_token", "gap"):
            self.targets_missed.labels(target)
        for cause in CAUSES:
            self.recoveries.labels(cause)
        for source in KV_SOURCES:
            self.prompt_sources.labels(source)
