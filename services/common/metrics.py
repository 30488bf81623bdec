"""What the services' Prometheus series share."""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable
from typing import ParamSpec

from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.registry import Collector

logger = logging.getLogger(__name__)
P = ParamSpec("P")

KV_SOURCES = ("local", "pulled", "restored", "computed")
SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)


class SecondsHistogram(Collector):
    """For one thread. The library's own takes locks and tries bucket after bucket, which tells at every token."""

    def __init__(self, name: str, help: str) -> None:
        self._name, self._help = name, help
        self._counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(SECONDS_BUCKETS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> list[HistogramMetricFamily]:
        bounds = (*(str(float(bound)) for bound in SECONDS_BUCKETS), "+Inf")
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._help, buckets, self._sum)]


def never_fails(observe: Callable[P, None]) -> Callable[P, None]:
    """For code that only tells of a request, and so must not be able to end it."""

    @functools.wraps(observe)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            observe(*args, **kwargs)
        except Exception:
            logger.exception("Could not record a metric or a span; the request goes on")

    return guarded
