"""Markdown tables from saved results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from baton.bench.display import share_with_spread
from baton.bench.goodput import Goodput
from baton.bench.load import Run
from baton.bench.summary import RateSummary, Summary, output_tokens_per_second, summarize
from benchmarks.goodput.results import Results
from benchmarks.goodput.systems import PEERS

RATE_HEADERS = (
    "requests/s",
    "requests",
    "good (range over seeds)",
    "good by the mean",
    "slow first token / stalled / failed",
    "first token p50 / p90, ms",
    "gap p50 / p99, ms",
    "prompt tokens computed, for each request",
)


def summaries(results: Results) -> dict[str, dict[str, Summary]]:
    """By workload, then by system."""
    runs: defaultdict[str, defaultdict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for measurement in results.measurements:
        for run in measurement.runs:
            runs[run.workload][measurement.label].append(run)
        for run in measurement.predicted_runs:
            runs[run.workload][f"{measurement.label}, simulated"].append(run)
    return {
        workload: {label: summarize(own, results.targets) for label, own in systems.items()}
        for workload, systems in runs.items()
    }


def comparison_report(results: Results) -> str:
    conditions = ", ".join(f"{name}: {value}" for name, value in results.conditions.items())
    parts = ["# Goodput\n", f"{conditions}\n", _starts_table(results)]
    for workload, systems in summaries(results).items():
        goodputs = {label: summary.goodput for label, summary in systems.items()}
        by_mean = {label: summary.goodput_by_mean_gap for label, summary in systems.items()}
        rows = ((label, str(goodputs[label]), str(by_mean[label])) for label in systems)
        parts += [
            f"## Workload: {workload}\n",
            _table(("system", "goodput, requests/s", "by the mean time per token"), rows),
            f"Baton over the best peer: {ratio_to_best_peer(goodputs)}.",
            f"By the mean time per token: {ratio_to_best_peer(by_mean)}.\n",
            _rates_table(systems),
        ]
    return "\n".join([*parts, "## Unloaded\n", _unloaded_table(results), "## Saturated\n", _saturated_table(results)])


def sweep_report(results: Results) -> str:
    parts = [f"## Sweep: {workload}\n\n{_rates_table(systems)}" for workload, systems in summaries(results).items()]
    failures = [f"{each.label} failed: {each.error}\n" for each in results.measurements if each.error]
    return "\n".join(parts + failures)


def ratio_to_best_peer(goodputs: Mapping[str, Goodput]) -> str:
    """Claims no more than the tested rates show: without a rate on each side of a goodput, only a bound."""
    peers = [goodput for label, goodput in goodputs.items() if label.partition(":")[0] in PEERS]
    if "baton" not in goodputs or not peers:
        return "not measured"
    own_low, own_high = _bounds(goodputs["baton"])
    peer_low, peer_high = map(max, zip(*map(_bounds, peers), strict=True))
    low, high = own_low / peer_high, own_high / peer_low if peer_low else float("inf")
    if low == high:
        return f"{low:.2f} times"
    bounds = [f"at least {low:.2f} times"] * (low > 0) + [f"at most {high:.2f} times"] * (high < float("inf"))
    return " and ".join(bounds) or "not determined by the tested rates"


def _bounds(goodput: Goodput) -> tuple[float, float]:
    return goodput.estimate or goodput.held_rate or 0.0, goodput.estimate or goodput.failed_rate or float("inf")


def _starts_table(results: Results) -> str:
    rows = [
        (
            each.label,
            str(each.settings),
            each.started,
            "" if each.foreign_cpu_share is None else f"{each.foreign_cpu_share:.0%}",
            _spread([seconds * 1000 for seconds in each.probe_seconds]),
            each.error or "",
        )
        for each in results.measurements
    ]
    return _table(("system", "settings", "started", "CPU taken by others", "host probe, ms", "error"), rows)


def _rates_table(systems: Mapping[str, Summary]) -> str:
    rows = [(label, *_rate_cells(row)) for label, summary in systems.items() for row in summary.rates]
    return _table(("system", *RATE_HEADERS), rows)


def _rate_cells(row: RateSummary) -> tuple[str, ...]:
    first_token, gap, verdicts = row.first_token_seconds, row.gap_seconds, row.verdicts
    return (
        f"{row.rate:g}",
        str(row.requests),
        share_with_spread(row),
        f"{row.good_share_by_mean_gap:.0%}",
        f"{verdicts.get('slow_first_token', 0)} / {verdicts.get('stalled', 0)} / {verdicts.get('failed', 0)}",
        f"{_ms(first_token.p50)} / {_ms(first_token.p90)}" if first_token else "",
        f"{_ms(gap.p50)} / {_ms(gap.p99)}" if gap else "",
        f"{row.computed_prompt_tokens / row.requests:.0f}" if row.computed_prompt_tokens else "",
    )


def _unloaded_table(results: Results) -> str:
    systems = [("calibration: vLLM on one core", [results.targets.calibration])]
    systems += [(each.label, each.unloaded) for each in results.measurements]
    rows = [
        (
            label,
            str(points[0].prompt_tokens),
            _spread([point.first_token_seconds * 1000 for point in points]),
            _spread([point.first_gap_seconds * 1000 for point in points]),
            _spread([point.gap_seconds * 1000 for point in points]),
        )
        for label, rounds in systems
        for points in zip(*(each.points for each in rounds), strict=True)
    ]
    return _table(("system", "prompt tokens", "first token, ms", "first to second token, ms", "gap, ms"), rows)


def _saturated_table(results: Results) -> str:
    groups: defaultdict[tuple[str, str, int], list[Run]] = defaultdict(list)
    for each in results.measurements:
        for burst in each.bursts:
            groups[each.label, burst.workload, len(burst.outcomes)].append(burst)
    rows = [
        (
            *map(str, key),
            str(sum(outcome.error is not None for burst in bursts for outcome in burst.outcomes)),
            _spread([output_tokens_per_second([burst]) for burst in bursts]),
        )
        for key, bursts in groups.items()
    ]
    return _table(("system", "workload", "requests at once", "failed", "output tokens/s"), rows)


def _spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    if len(values) < 2:
        return "".join(f"{value:,.0f}" for value in values)
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, ["---"] * len(headers), *rows))


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}"
