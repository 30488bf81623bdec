"""Picks each peer's best settings."""

from statistics import fmean

from baton.bench.errors import BenchError
from baton.bench.goodput import Targets
from baton.bench.outcome import Outcome
from baton.bench.summary import good_share
from benchmarks.goodput.results import Measurement, Results
from benchmarks.goodput.settings import Settings


def choose_settings(sweep: Results) -> dict[str, Settings]:
    """At the highest rate that a system was tried at, the most good requests win, and then the most room."""
    chosen = {}
    tried = [measurement for measurement in sweep.measurements if measurement.runs and not measurement.error]
    for system in dict.fromkeys(measurement.system for measurement in tried):
        own = [measurement for measurement in tried if measurement.system == system]
        highest_rate = max(_load(measurement)[0][0] for measurement in own)
        finalists = [measurement for measurement in own if _load(measurement)[0][0] == highest_rate]
        if len(set(map(_load, finalists))) > 1:
            raise BenchError(f"the settings of {system} were tried under different loads, so they cannot be ranked")
        chosen[system] = max(finalists, key=lambda measurement: score(measurement, sweep.targets)).settings
    return chosen


def _load(measurement: Measurement) -> tuple[tuple[float, str, int, int], ...]:
    """Highest rate first."""
    return tuple(
        sorted(((run.rate, run.workload, run.seed, len(run.outcomes)) for run in measurement.runs), reverse=True)
    )


def score(measurement: Measurement, targets: Targets) -> tuple[float, float]:
    outcomes = [outcome for run in measurement.runs for outcome in run.outcomes]
    return good_share(outcomes, targets), fmean(_room(outcome, targets) for outcome in outcomes)


def _room(outcome: Outcome, targets: Targets) -> float:
    """The unused part of the nearer limit. It is 0 for a request that is not good."""
    if outcome.first_token_seconds is None or targets.judge(outcome) != "good":
        return 0.0
    first_token = outcome.first_token_seconds / targets.first_token_limit(outcome.prompt_tokens)
    gap = max(outcome.all_gaps_seconds, default=0.0) / targets.gap_limit(outcome.prompt_tokens)
    return 1 - max(first_token, gap)
