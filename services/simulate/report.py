"""The table and the plot of a sweep."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from baton.common.sizes import format_size
from baton.simulate.errors import SimulationError
from baton.simulate.profile import WorkerProfile
from baton.simulate.sizing import Need
from baton.simulate.sweep import Split

HEADINGS = (
    "context",
    "generation",
    "within\ntarget",
    "first\ntoken",
    "gap",
    "first\ntoken p90",
    "longest\ngap p90",
    "cache\nhits",
    "handed\noff",
)


def table(splits: Sequence[Split]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    for heading in HEADINGS:
        result.add_column(heading, justify="right")
    for split in splits:
        result.add_row(
            str(split.context),
            str(split.generation),
            *(f"{share:.1%}" for share in (split.good_share, split.first_token_share, split.gap_share)),
            *map(_duration, (split.first_token_p90_seconds, split.longest_gap_p90_seconds)),
            *(f"{share:.0%}" for share in (split.cached_share, split.handed_off_share)),
        )
    return result


def sizing_advice(needs: Sequence[Need], worker: WorkerProfile, workers: int) -> str:
    def size(tokens: float) -> str:
        return format_size(tokens * worker.kv_bytes_per_token) if worker.kv_bytes_per_token else f"{tokens:,.0f} tokens"

    have = worker.kv_total_tokens * workers
    if needs[-1].cache_tokens <= have:
        return f"The engines' caches, {size(have)} in all, hold all that this traffic uses again. It needs no tier."
    lines = [f"The engines' caches hold {size(have)}. Compared with a cache of unlimited size:"]
    for need in needs:
        tokens = need.cache_tokens
        tiers = f"a shared --kv-disk of {size(tokens)}, or a --kv-ram of {size(tokens / workers)} on each worker"
        lines.append(
            f"  to compute at most {need.factor:.2f} times as much, use {tiers if tokens > have else 'no tier'}"
        )
    return "\n".join(lines)


def plot(path: Path, splits: Sequence[Split], required_share: float) -> None:
    # Importing takes most of a second, which no other command should pay.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    counts = [split.context for split in splits]
    axes.plot(counts, [100 * split.good_share for split in splits], "o-", linewidth=2.5, label="both targets")
    axes.plot(counts, [100 * split.first_token_share for split in splits], "--", label="first token")
    axes.plot(counts, [100 * split.gap_share for split in splits], "--", label="token gap")
    axes.axhline(100 * required_share, color="grey", linestyle=":", label="required")
    workers = splits[0].context + splits[0].generation
    axes.set(xlabel=f"context workers, of {workers}", ylabel="% of requests within target", ylim=(0, 103))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise SimulationError(f"cannot write {path}: {error.strerror}") from error


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"
