"""The errors and latency of one version, in a form that the routers can add up."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from baton.common.service_tier import ServiceTier
from baton.state.records import Record

_BUCKET_RATIO = 1.05
_LEAST_SECONDS = 1e-4


class Outcomes(msgspec.Struct):
    requests: int = 0
    failed: int = 0
    # How many requests fell in each bucket: by the time to the first token, and by the mean time of each later one.
    first_token: dict[int, int] = {}
    each_token: dict[int, int] = {}

    def add(self, record: Record) -> None:
        self.requests += 1
        self.failed += record.state == "failed"
        is_timed = record.state == "finished" and record.service_tier is not ServiceTier.FLEX
        if is_timed and (first := record.timings.get("first_token_seconds")) is not None:
            _count(self.first_token, first)
            if record.output_tokens > 1:
                _count(self.each_token, (record.timings["total_seconds"] - first) / (record.output_tokens - 1))


def summarize(of_each_router: Iterable[Any]) -> dict[str, Any]:
    """Takes one version's outcomes, as they are in Redis."""
    parts = msgspec.convert(list(of_each_router), list[Outcomes], str_keys=True)
    summary: dict[str, Any] = {name: sum(getattr(each, name) for each in parts) for name in ("requests", "failed")}
    for name in ("first_token", "each_token"):
        buckets = sum((Counter(getattr(each, name)) for each in parts), Counter[int]())
        summary[f"{name}_seconds"] = {"p50": _quantile(buckets, 0.5), "p95": _quantile(buckets, 0.95)}
    return summary


def _count(buckets: dict[int, int], seconds: float) -> None:
    bucket = round(math.log(max(seconds, _LEAST_SECONDS), _BUCKET_RATIO))
    buckets[bucket] = buckets.get(bucket, 0) + 1


def _quantile(buckets: Mapping[int, int], share: float) -> float | None:
    left = share * sum(buckets.values())
    for bucket in sorted(buckets):
        left -= buckets[bucket]
        if left <= 0:
            return _BUCKET_RATIO**bucket
    return None
