"""Picks each peer's best settings."""

from statistics import fmean

from baton.bench.errors import BenchError
from baton.bench.goodput import Targets
from baton.bench.outcome import Outcome
from baton.bench.summary import good_share
from benchmarks.goodput.results import Measurement, Results
from benchmarks.goodput.settings import Settings

CANDIDATES = ()


def choose_settings(sweep: Results) -> dict[str, Settings]:
    """The largest share of good requests wins, and among equals the most room below the limits."""
    chosen = {}
    for system in dict.fromkeys(measurement.system for measurement in sweep.measurements):
        tried = [each for each in sweep.measurements if each.system == system and each.runs and not each.error]
        if (
            len({tuple((run.workload, run.rate, run.seed, len(run.outcomes)) for run in each.runs) for each in tried})
            > 1
        ):
            raise BenchError(f"the settings of {system} were tried under different loads, so they cannot be ranked")
        if tried:
            chosen[system] = max(tried, key=lambda measurement: score(measurement, sweep.targets)).settings
    return chosen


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
