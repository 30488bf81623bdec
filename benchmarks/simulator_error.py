"""Replays one small trace on a running cluster and in the simulator, and prints how far apart they are."""

import argparse
import asyncio
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np

from baton.bench.arguments import natural_int, positive_float, positive_int
from baton.bench.client import connect
from baton.bench.errors import BenchError
from baton.bench.load import run_load, warm_up
from baton.bench.outcome import Outcome
from baton.bench.schedule import trace_schedule
from baton.bench.workloads import LONG_PROMPT_TOKENS, OUTPUT_TOKENS, SHORT_PROMPT_TOKENS
from baton.common.trace import BLOCK_TOKENS, TraceRequest, read_trace
from baton.scheduling.views import Policy
from baton.simulate.cluster import Cluster
from baton.simulate.errors import SimulationError
from baton.simulate.measured import load_profile
from baton.simulate.request import Job
from baton.simulate.targets import Targets
from baton.simulate.workload import from_trace

# With the default arrivals, the last request has ended or timed out within three minutes.
REQUEST_TIMEOUT_SECONDS = 75
SHARING_SHARE = 0.3


def write_trace(path: Path, rate: float, seconds: float, seed: int) -> None:
    """Every third prompt is long, and some long ones begin with the first block of an earlier one."""
    rng, ids = random.Random(seed), itertools.count()
    first_blocks: list[int] = []
    arrivals = sorted(rng.uniform(0, seconds) for _ in range(max(3, round(rate * seconds))))
    with path.open("w") as file:
        for position, arrival in enumerate(arrivals):
            tokens = LONG_PROMPT_TOKENS if position % 3 == 2 else SHORT_PROMPT_TOKENS
            hash_ids = [next(ids) for _ in range(0, tokens, BLOCK_TOKENS)]
            if tokens > BLOCK_TOKENS:
                if first_blocks and rng.random() < SHARING_SHARE:
                    hash_ids[0] = rng.choice(first_blocks)
                first_blocks.append(hash_ids[0])
            line = {"timestamp": round(arrival * 1000), "input_length": tokens, "output_length": OUTPUT_TOKENS}
            print(json.dumps(line | {"hash_ids": hash_ids}), file=file)


async def replay(url: str, api_key: str | None, trace: Sequence[TraceRequest]) -> list[Outcome]:
    async with connect(url, api_key=api_key, timeout_seconds=REQUEST_TIMEOUT_SECONDS) as client:
        await warm_up(client)
        outcomes = (await run_load(client, trace_schedule(trace, rate=None, shrink=1))).outcomes
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise BenchError(f"{len(errors)} of {len(outcomes)} requests failed, the first with: {errors[0]}")
    return outcomes


def as_observed(job: Job, outcome: Outcome) -> Job:
    """The real request in the simulator's terms, so that one rule judges both."""
    arrival = job.request.arrival_seconds
    return Job(
        job.request,
        job.demand,
        first_token_at=arrival + (outcome.first_token_seconds or 0.0),
        longest_gap=max(outcome.all_gaps_seconds, default=0.0),
        finished_at=arrival + outcome.total_seconds,
    )


@dataclass(frozen=True)
class Comparison:
    real: list[Job]
    simulated: list[Job]
    targets: Targets

    def print(self) -> None:
        print("| | real | simulated | error |\n| --- | --- | --- | --- |")
        real, simulated = (100 * fmean(map(self.targets.is_good, jobs)) for jobs in (self.real, self.simulated))
        print(f"| within target | {real:.0f}% | {simulated:.0f}% | {simulated - real:+.0f} points |")
        real_times, simulated_times = _times(self.real), _times(self.simulated)
        for name, percentile in itertools.product(real_times, (50, 90)):
            real, simulated = (float(np.percentile(times[name], percentile)) for times in (real_times, simulated_times))
            print(f"| {name}, p{percentile} | {real:.3f} s | {simulated:.3f} s | {simulated / real - 1:+.0%} |")
        print("\nMedian error for one request:")
        for name in real_times:
            pairs = zip(real_times[name], simulated_times[name], strict=True)
            print(f"  {name}: {median(abs(simulated / real - 1) for real, simulated in pairs):.0%}")


def _times(jobs: Sequence[Job]) -> dict[str, list[float]]:
    return {
        "first token": [job.first_token_seconds or 0.0 for job in jobs],
        "longest gap": [job.longest_gap for job in jobs],
        "whole request": [(job.finished_at or 0.0) - job.request.arrival_seconds for job in jobs],
    }


def compare(args: argparse.Namespace) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        write_trace(path := Path(folder, "trace.jsonl"), args.rate, args.seconds, args.seed)
        trace = read_trace(path)
    # Read before the replay: the simulator is to predict the run, not to be fitted to it.
    profile = load_profile(args.url, args.api_key)
    workload = from_trace(trace, profile.generation.block_size)
    policy = Policy(always_disaggregate=args.disaggregate == "always")
    jobs = Cluster(profile, args.context, args.generation, policy, block_size=workload.block_size).replay(
        workload.requests
    )
    print(f"{len(trace)} requests over {args.seconds:g} s, on {args.context} + {args.generation} workers", flush=True)
    outcomes = asyncio.run(replay(args.url, args.api_key, trace))
    real = [as_observed(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]
    return Comparison(real, jobs, Targets(profile.generation.cost))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", nargs="?", default="http://127.0.0.1:8000", help="of a router with no other load (default: %(default)s)")
    add("--api-key", default=os.environ.get("BATON_API_KEY"), help="default: $BATON_API_KEY")
    add("--context", type=natural_int, default=1, help="as the cluster was started (default: %(default)s)")
    add("--generation", type=positive_int, default=1, help="as the cluster was started (default: %(default)s)")
    add("--disaggregate", choices=("auto", "always"), default="auto", help="as the cluster was started")
    add("--rate", type=positive_float, default=1.0, help="requests/s (default: %(default)s)")
    add("--seconds", type=positive_float, default=90.0, help="of arrivals (default: %(default)s)")
    add("--seed", type=natural_int, default=0)
    try:
        compare(parser.parse_args()).print()
    except (BenchError, SimulationError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
