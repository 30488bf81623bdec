"""Draws the share of good requests and the latencies against the request rate."""

import math
from collections.abc import Mapping
from pathlib import Path

from baton.bench.errors import BenchError
from baton.bench.summary import Summary


def plot(path: Path, workloads: Mapping[str, Mapping[str, Summary]], required_share: float) -> None:
    """Each workload gets a row of panels, and each system a line. The band spans the seeds."""
    # Importing takes most of a second, which no other command should pay.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.6 * len(workloads)), layout="constrained")
    names = list(dict.fromkeys(name for systems in workloads.values() for name in systems))
    panels = figure.subplots(len(workloads), 3, squeeze=False)
    for (workload, systems), (share, first_token, gap) in zip(workloads.items(), panels, strict=True):
        for name, summary in systems.items():
            rows = summary.rates
            rates = [row.rate for row in rows]
            color = f"C{names.index(name)}"
            share.plot(rates, [100 * row.good_share for row in rows], "o-", color=color, label=name)
            lowest, highest = ([100 * pick(row.good_share_by_seed) for row in rows] for pick in (min, max))
            share.fill_between(rates, lowest, highest, color=color, alpha=0.15)
            first_tokens = [row.first_token_seconds.p90 if row.first_token_seconds else math.nan for row in rows]
            first_token.plot(rates, first_tokens, "o-", color=color)
            gap.plot(rates, [row.gap_seconds.p99 if row.gap_seconds else math.nan for row in rows], "o-", color=color)
        share.axhline(100 * required_share, color="grey", linestyle="--", linewidth=1)
        share.set(title=f"{workload}: good requests", ylabel="%", ylim=(0, 103))
        share.legend()
        first_token.set(title="first token, p90", ylabel="seconds", ylim=(0, None))
        gap.set(title="token gap, p99", ylabel="seconds", ylim=(0, None))
        for panel in (share, first_token, gap):
            panel.set(xlabel="requests/s", xlim=(0, None))
            panel.grid(alpha=0.3)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
