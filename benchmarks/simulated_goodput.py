"""`baton bench`'s workloads on two simulated one-core workers: a quick check of a change to placement."""

import argparse
import itertools
from collections.abc import Sequence
from statistics import mean

from baton.bench.schedule import poisson_schedule
from baton.bench.workloads import OUTPUT_TOKENS, SHORT_PROMPT_TOKENS, WORKLOADS
from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets, default_pace
from baton.scheduling.views import Policy
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Job
from baton.simulate.targets import Targets
from benchmarks.simulated_load import closed_loop, offer

# Fitted to SmolLM2-135M on one AMD EPYC core: steps of 37 ms for one stream and 64 ms for sixteen, and prefills of
# 0.23 s, 2.6 s and 4.7 s for 100, 1,200 and 2,000 tokens.
COST = CostModel(
    step=0.035,
    prefill_token=1.88e-3,
    prefill_attention=4.4e-7,
    decode_stream=1.6e-3,
    decode_context_token=1.4e-6,
    transfer_token=1e-5,
)
FLEETS = {"auto": (1, 1, False), "always": (1, 1, True), "no context worker": (0, 2, False)}
GOOD_SHARE = 0.9
# The second is the limit of `baton bench`, on a machine whose idle gap is a little longer than an engine's bare step.
RULES = {"default targets": Targets(COST), "no gap over 1.1 paces": Targets(COST, gap=1.1 * default_pace(COST))}


def cluster(fleet: str, seed: int, cost: CostModel = COST) -> Cluster:
    context, generation, always = FLEETS[fleet]
    pace, gap_target = GapTargets.of(cost, None)
    core = WorkerProfile(
        cost, gap_target, block_size=CPU_BLOCK_SIZE, kv_total_tokens=90_000, max_streams=128, noise=0.1, pace=pace
    )
    profile = Profile("one CPU core", core, core)
    return Cluster(profile, context, generation, Policy(always), block_size=core.block_size, seed=seed)


def serve(fleet: str, workload: str, rate: float, requests: int, seeds: Sequence[int]) -> list[Job]:
    schedules = (poisson_schedule(workload, requests, rate, seed) for seed in seeds)
    return [job for run in schedules for job in offer(cluster(fleet, run.seed), run)]


def goodput(fleet: str, workload: str, targets: Targets, requests: int, seeds: Sequence[int]) -> float:
    held, failed = 0.1, 10.0
    while failed / held > 1.02:
        rate = (held * failed) ** 0.5
        share = mean(map(targets.is_good, serve(fleet, workload, rate, requests, seeds)))
        held, failed = (rate, failed) if share >= GOOD_SHARE else (held, rate)
    return held


def saturated_tokens_per_second(fleet: str, clients: int, rounds: int = 8) -> float:
    return closed_loop(cluster(fleet, seed=0), SHORT_PROMPT_TOKENS, OUTPUT_TOKENS, clients, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300, help="in one run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=4, help="runs for one rate (default: %(default)s)")
    args = parser.parse_args()
    print(f"| | {' | '.join(FLEETS)} |\n|{' --- |' * (len(FLEETS) + 1)}")
    for workload, (rule, targets) in itertools.product(WORKLOADS, RULES.items()):
        rates = (f"{goodput(fleet, workload, targets, args.requests, range(args.seeds)):.2f}" for fleet in FLEETS)
        print(f"| {workload}, {rule}, goodput in requests/s | {' | '.join(rates)} |")
    for clients in (16, 32, 64):
        rates = (f"{saturated_tokens_per_second(fleet, clients):.0f}" for fleet in FLEETS)
        print(f"| {clients} clients in a closed loop, tokens/s | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
