"""Reduces runs to one row for each rate."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from baton.bench.goodput import Goodput, Targets, Verdict, find_goodput
from baton.bench.load import Run
from baton.bench.outcome import Outcome


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    max: float


class RateSummary(msgspec.Struct, frozen=True):
    """The results at one rate, over all seeds."""

    rate: float
    requests: int
    good_share: float
    good_share_by_seed: list[float]
    good_share_by_mean_gap: float
    verdicts: dict[Verdict, int]
    errors: dict[str, int]
    first_token_seconds: Percentiles | None
    gap_seconds: Percentiles | None
    first_gap_seconds: Percentiles | None
    output_tokens_per_second: float
    max_late_seconds: float
    # Below `rate` where turns wait for slow replies.
    achieved_rate: float
    computed_prompt_tokens: int


class Summary(msgspec.Struct, frozen=True):
    goodput: Goodput
    goodput_by_mean_gap: Goodput
    rates: list[RateSummary]


def summarize(runs: Sequence[Run], targets: Targets) -> Summary:
    """The runs must be of one workload on one system."""
    rates = sorted({run.rate for run in runs})
    rows = [_summarize_rate([run for run in runs if run.rate == rate], targets) for rate in rates]
    by_every_gap = find_goodput({row.rate: row.good_share for row in rows}, targets.good_share)
    by_mean_gap = find_goodput({row.rate: row.good_share_by_mean_gap for row in rows}, targets.good_share)
    return Summary(by_every_gap, by_mean_gap, rows)


def good_share(outcomes: Sequence[Outcome], targets: Targets) -> float:
    return sum(targets.judge(outcome) == "good" for outcome in outcomes) / len(outcomes)


def good_share_on_average(outcomes: Sequence[Outcome], targets: Targets) -> float:
    return sum(map(targets.is_good_on_average, outcomes)) / len(outcomes)


def output_tokens_per_second(runs: Sequence[Run]) -> float:
    """Counts whole replies only, over the time from each run's first arrival to its last token."""
    tokens = sum(outcome.output_tokens for run in runs for outcome in run.outcomes if outcome.error is None)
    return tokens / _seconds(runs)


def _seconds(runs: Sequence[Run]) -> float:
    return sum(max(outcome.sent_seconds + outcome.total_seconds for outcome in run.outcomes) for run in runs)


def _summarize_rate(runs: Sequence[Run], targets: Targets) -> RateSummary:
    outcomes = [outcome for run in runs for outcome in run.outcomes]
    first_tokens = [outcome.first_token_seconds for outcome in outcomes if outcome.first_token_seconds is not None]
    return RateSummary(
        rate=runs[0].rate,
        requests=len(outcomes),
        good_share=good_share(outcomes, targets),
        good_share_by_seed=[good_share(run.outcomes, targets) for run in runs],
        good_share_by_mean_gap=good_share_on_average(outcomes, targets),
        verdicts=dict(Counter(map(targets.judge, outcomes))),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        first_token_seconds=_percentiles(first_tokens),
        gap_seconds=_percentiles([gap for outcome in outcomes for gap in outcome.all_gaps_seconds]),
        first_gap_seconds=_percentiles([gaps[0] for outcome in outcomes for gaps in outcome.gaps_seconds if gaps]),
        output_tokens_per_second=output_tokens_per_second(runs),
        max_late_seconds=max(outcome.late_seconds for outcome in outcomes),
        achieved_rate=len(outcomes) / _seconds(runs),
        computed_prompt_tokens=sum((each.server_prompt_tokens or 0) - (each.cached_tokens or 0) for each in outcomes),
    )


def _percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, [50, 90, 99, 100]).round(5).tolist()) if values else None
