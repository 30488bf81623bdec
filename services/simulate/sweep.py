"""Simulates each split, a way to divide the workers between the two roles, and says which to deploy."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from statistics import fmean

import numpy as np

from baton.scheduling.views import Policy
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile
from baton.simulate.targets import Targets
from baton.simulate.workload import Workload

MAX_SPLITS = 16
# Shares closer than this are a tie, which the fewest context workers win.
TIE_SHARE = 0.005


@dataclass(frozen=True, slots=True)
class Split:
    """Shares are of all requests. Percentiles are of those served, and None if none was."""

    context: int
    generation: int
    good_share: float
    first_token_share: float
    gap_share: float
    first_token_p90_seconds: float | None
    longest_gap_p90_seconds: float | None
    cached_share: float  # of prompt tokens
    handed_off_share: float
    too_large: int
    pulled_share: float = 0.0  # of prompt tokens, and part of `cached_share`
    restored_share: float = 0.0


@dataclass(frozen=True, slots=True)
class Experiment:
    workload: Workload
    profile: Profile
    workers: int
    policy: Policy
    targets: Targets

    def simulate(self, context: int) -> Split:
        generation = self.workers - context
        cluster = Cluster(self.profile, context, generation, self.policy, block_size=self.workload.block_size)
        jobs = cluster.replay(self.workload.requests)
        served = [job for job in jobs if job.plan]
        prompt_tokens = sum(job.request.prompt_tokens for job in jobs)
        return Split(
            context,
            generation,
            good_share=fmean(map(self.targets.is_good, jobs)),
            first_token_share=fmean(map(self.targets.first_token_holds, jobs)),
            gap_share=fmean(map(self.targets.gap_holds, jobs)),
            first_token_p90_seconds=_p90([job.first_token_seconds or 0.0 for job in served]),
            longest_gap_p90_seconds=_p90([job.longest_gap for job in served]),
            cached_share=sum(job.cached_tokens for job in jobs) / prompt_tokens,
            handed_off_share=fmean(bool(job.plan and job.plan.context) for job in jobs),
            too_large=len(jobs) - len(served),
            pulled_share=sum(job.pulled_tokens for job in jobs) / prompt_tokens,
            restored_share=sum(job.restored_tokens for job in jobs) / prompt_tokens,
        )

    def sweep(self, context_counts: Sequence[int], processes: int) -> Iterator[Split]:
        if (processes := min(processes, len(context_counts))) == 1:
            yield from map(self.simulate, context_counts)
            return
        with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            yield from pool.map(self.simulate, context_counts)


def possible_context_counts(workers: int, profile: Profile) -> list[int]:
    """Every split that leaves a generation worker, and divides no group."""
    counts = range(0, workers, profile.context.group_size)
    return [count for count in counts if not (workers - count) % profile.generation.group_size]


def context_counts(workers: int, profile: Profile) -> list[int]:
    """Every possible split, or for a large fleet evenly spaced ones."""
    possible = possible_context_counts(workers, profile)
    count = min(len(possible), MAX_SPLITS)
    return [possible[position * len(possible) // count] for position in range(count)]


def advise(splits: Sequence[Split], required_share: float) -> str:
    """`splits` begins with the one that has no context worker."""
    plain, top_share = splits[0], max(split.good_share for split in splits)
    enough = required_share if top_share >= required_share else 0.0
    best = next(split for split in splits if split.good_share >= max(top_share - TIE_SHARE, enough))
    if best is plain:
        advice = (
            f"Disaggregation will not help at this load: with --context 0 --generation {plain.generation}, "
            f"{plain.good_share:.1%} of requests are within target."
        )
    else:
        advice = (
            f"Deploy --context {best.context} --generation {best.generation}: {best.good_share:.1%} of requests "
            f"are within target, against {plain.good_share:.1%} without disaggregation."
        )
    if top_share < required_share:
        advice += f" No split reaches {required_share:.0%}: add workers or relax the targets."
    if best.too_large:
        advice += f" {best.too_large:,} of the requests can never fit a worker's cache, and count as missed."
    return advice


def _p90(values: Sequence[float]) -> float | None:
    return float(np.percentile(values, 90)) if values else None
