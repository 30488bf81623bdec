"""Progress and results on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from baton.bench.goodput import Targets
from baton.bench.outcome import Outcome
from baton.bench.schedule import Schedule
from baton.bench.summary import Percentiles, RateSummary, Summary


@contextmanager
def showing_progress(schedule: Schedule, targets: Targets) -> Iterator[Callable[[Outcome], None]]:
    """Yields the function to call with each outcome."""
    title = TextColumn(f"{schedule.workload}, {schedule.rate:.3g} requests/s, seed {schedule.seed}")
    columns = (title, BarColumn(20), MofNCompleteColumn(), TextColumn("{task.fields[good]} good"), TimeElapsedColumn())
    # Drawing takes CPU time that the server may need.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task("", total=len(schedule.arrivals), good=0)
        good = 0

        def advance(outcome: Outcome) -> None:
            nonlocal good
            good += targets.judge(outcome) == "good"
            progress.update(task, advance=1, good=good)

        yield advance


def print_summary(summary: Summary) -> None:
    headers = ("req/s\n(achieved)", "good", "first token ms\np50/p90/p99", "gap ms\np50/p90/p99/max", "tokens/s")
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for row in summary.rates:
        gap = row.gap_seconds
        gaps = f"{_milliseconds(gap)}/{gap.max * 1000:.0f}" if gap else "-"
        speed = f"{row.output_tokens_per_second:.0f}"
        rates = f"{row.rate:.3g} ({row.achieved_rate:.3g})"
        table.add_row(rates, share_with_spread(row), _milliseconds(row.first_token_seconds), gaps, speed)
    console = Console(markup=False, highlight=False)
    console.print(table)
    for row in summary.rates:
        for error, count in row.errors.items():
            console.print(f"{count} failed at {row.rate:.3g} requests/s: {error}")
    console.print(f"Goodput, in requests/s: {summary.goodput}")
    console.print(f"Goodput by the mean time per token: {summary.goodput_by_mean_gap}")


def share_with_spread(row: RateSummary) -> str:
    seeds = row.good_share_by_seed
    return f"{row.good_share:.0%}" + (f" ({min(seeds):.0%} to {max(seeds):.0%})" if len(seeds) > 1 else "")


def _milliseconds(seconds: Percentiles | None) -> str:
    return "/".join(f"{value * 1000:.0f}" for value in (seconds.p50, seconds.p90, seconds.p99)) if seconds else "-"
