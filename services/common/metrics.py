"""What the services' Prometheus series share."""

import bisect
import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec

from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

logger = logging.getLogger(__name__)
P = ParamSpec("P")

KV_SOURCES = ("local", "pulled", "restored", "computed")
SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)
# vLLM's series about whole requests, which routers export: each histogram's family of buckets and its help.
VLLM_REQUEST_HISTOGRAMS = {
    "time_to_first_token_seconds": ("time_to_first_token", "From arrival to a choice's first token"),
    "inter_token_latency_seconds": ("inter_token_latency", "Between two outputs"),
    "request_time_per_output_token_seconds": ("inter_token_latency", "A choice's mean time for a token"),
    "e2e_request_latency_seconds": ("request_latency", "From arrival to a choice's end"),
    "request_queue_time_seconds": ("request_latency", "From arrival to the start of the prefill"),
    "request_prefill_time_seconds": ("request_latency", "From the start of the prefill to the first token"),
    "request_decode_time_seconds": ("request_latency", "From the first token to the last"),
    "request_inference_time_seconds": ("request_latency", "From the start of the prefill to the last token"),
    "request_prompt_tokens": ("request_tokens", "Length of the prompt"),
    "request_generation_tokens": ("request_tokens", "Length of a choice"),
    "request_max_num_generation_tokens": ("request_tokens", "Length of a prompt's longest choice"),
    "request_params_max_tokens": ("request_tokens", "The max_tokens of a choice"),
    "request_params_n": ("request_params_n", "The n of a prompt"),
}
VLLM_REQUEST_SERIES = (*VLLM_REQUEST_HISTOGRAMS, "request_success", "prompt_tokens", "generation_tokens")


class QuickHistogram(Collector):
    """A histogram for one thread. prometheus_client's takes locks and scans its buckets, too slow for every token."""

    def __init__(
        self, name: str, help: str, bounds: Sequence[float] = SECONDS_BUCKETS, labels: Mapping[str, str] | None = None
    ) -> None:
        self._name, self._help, self._bounds, self._labels = name, help, bounds, dict(labels or {})
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._created = time.time()

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> list[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._help, labels=list(self._labels))
        bounds = (*map(floatToGoString, self._bounds), "+Inf")
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family.add_metric(list(self._labels.values()), buckets, self._sum)
        family.add_sample(f"{self._name}_created", self._labels, self._created)
        return [family]


def never_fails(observe: Callable[P, None]) -> Callable[P, None]:
    """Logs and swallows errors in code that only observes a request, so that they cannot end the request."""

    @functools.wraps(observe)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            observe(*args, **kwargs)
        except Exception:
            logger.exception("Could not record a metric or a span; the request goes on")

    return guarded
