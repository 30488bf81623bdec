"""The router's Prometheus series."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily
from prometheus_client.registry import Collector

from baton.common.metrics import KV_SOURCES, VLLM_REQUEST_HISTOGRAMS, QuickHistogram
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

        def seconds(name: str, help: str) -> QuickHistogram:
            registry.register(histogram := QuickHistogram(name, help))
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
        self.redis_up = gauge("baton_redis_up", "1 while Redis answers and takes writes")
        self.keys_file_ok = gauge("baton_keys_file_ok", "0 while the file of --keys fails to load")
        self.model_info = gauge("baton_model_info", "1, with the name or folder that workers load", "model", "source")
        self.model_requests = counter("baton_model_requests", "Requests by model", "model", "outcome")
        self.model_queued = gauge("baton_model_queued_requests", "Requests that wait for room, by model", "model")
        self.awaited_in_use = gauge(
            "baton_awaited_model_in_use",
            "1 if a model of --await-model has had a request within a minute",
            "model",
            "source",
        )
        self.model_workers = gauge("baton_model_workers", "Workers by model", "model", "role", "state")
        self.version_requests = counter("baton_version_requests", "Requests by version", "model", "version", "outcome")
        self.version_workers = gauge("baton_version_workers", "Available workers", "model", "version", "source")
        self.flex_requests = counter("baton_flex_requests", "Flex requests by how they ended", "outcome")
        self.flex_prompt_tokens = counter("baton_flex_prompt_tokens", "The part of the prompt tokens that is flex work")
        self.flex_queued = gauge("baton_flex_queued_requests", "Flex requests that wait in this router")
        self.key_requests = counter("baton_key_requests", "Requests by their key's name", "key", "model", "outcome")
        self.key_tokens = counter("baton_key_tokens", "Tokens by their key's name", "key", "model", "kind")
        self.batches = gauge("baton_batches", "The cluster's batches that have not ended", "model", "status")
        self.batch_backlog = gauge("baton_batch_backlog_lines", "The cluster's lines without an answer", "model")
        self.batch_lines = counter("baton_batch_lines", "Lines of batches by how they ended", "model", "outcome")
        self.promoted_lines = counter("baton_batch_promoted_lines", "Lines sent in the default tier", "model")

        # A series that starts at 0 lets `increase` see its first event.
        for outcome in (*FINAL_STATES, "rejected"):
            self.flex_requests.labels(outcome)
            for phase in LIVE_STATES:
                self.requests.labels(outcome, phase)
        for target in ("first_token", "gap"):
            self.targets_missed.labels(target)
        for cause in CAUSES:
            self.recoveries.labels(cause)
        for source in KV_SOURCES:
            self.prompt_sources.labels(source)


class VllmSeries(Collector):
    """vLLM's series about the requests for one model, under vLLM's names and labels."""

    def __init__(self, model: str, buckets: Mapping[str, Sequence[float]]) -> None:
        self._labels = {"model_name": model, "engine": "0"}
        self._histograms = {
            name: QuickHistogram(f"vllm:{name}", help, buckets[family], self._labels)
            for name, (family, help) in VLLM_REQUEST_HISTOGRAMS.items()
        }
        self.observe_gap = self._histograms["inter_token_latency_seconds"].observe
        self.successes = dict.fromkeys(("stop", "length", "abort", "error", "repetition"), 0)
        self.prompt_tokens = self.generation_tokens = 0

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        for histogram in self._histograms.values():
            yield from histogram.collect()
        for name in ("prompt_tokens", "generation_tokens"):
            tokens = CounterMetricFamily(f"vllm:{name}", "Tokens as clients count them", labels=names)
            tokens.add_metric(values, getattr(self, name))
            yield tokens
        successes = CounterMetricFamily("vllm:request_success", "Finished choices", labels=[*names, "finished_reason"])
        for reason, count in self.successes.items():
            successes.add_metric([*values, reason], count)
        yield successes


class Joined(Collector):
    """Merges several collectors, since Prometheus wants all samples of one name together."""

    def __init__(self, collectors: Iterable[Collector], shows_key: Callable[[str], bool]) -> None:
        """`shows_key` says whether to show a team's samples, given the team's name from their label `key`."""
        self._collectors = collectors
        self._shows_key = shows_key

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for collector in self._collectors for family in collector.collect()):
            family.samples = [
                each for each in family.samples if "key" not in each.labels or self._shows_key(each.labels["key"])
            ]
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        return families.values()
