"""Placement in the simulator: prefix hits, balance, what context workers cost and give, and the time that it takes."""

import argparse
import itertools
import random
import sys
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

from baton.bench.arguments import positive_float, positive_int
from baton.common.trace import BLOCK_TOKENS, TraceError, TraceRequest, read_trace
from baton.scheduling.cost import CostModel
from baton.scheduling.holdings import Directory, Holdings
from baton.scheduling.placement import Plan, place
from baton.scheduling.prefix_index import PrefixIndex
from baton.scheduling.views import Demand, Policy, Snapshot, WorkerView
from baton.simulate.cache import BlockCache
from baton.simulate.cluster import Cluster, Placer
from baton.simulate.errors import SimulationError
from baton.simulate.profile import Profile, h100_estimate
from baton.simulate.request import Request
from baton.simulate.sweep import Experiment
from baton.simulate.targets import Targets
from baton.simulate.workload import Workload, from_trace

WORKERS = 16
MIN_HIT_SHARE = 0.95
MAX_LOAD_RATIO = 1.25
MAX_POINTS_LOST = 2.0
RATES = (6, 10, 14, 18, 22)
LARGE_FLEET = (250, 750)
PROMPT_TOKENS = 12_000
MAX_PLACEMENT_SECONDS = 1e-3


def _if_room(worker: WorkerView, demand: Demand, reason: str) -> Plan | None:
    fits = worker.kv_tokens + demand.room(worker.cache) <= worker.kv_total_tokens
    return Plan(None, worker, demand.prompt_tokens, reason) if fits else None


def round_robin() -> Placer:
    turns = itertools.count()

    def choose(demand: Demand, holdings: Holdings, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
        in_turn = (fleet.generation[next(turns) % len(fleet.generation)] for _ in fleet.generation)
        return next(filter(None, (_if_room(worker, demand, "round_robin") for worker in in_turn)), None)

    return choose


def least_loaded(
    demand: Demand, holdings: Holdings, fleet: Snapshot, policy: Policy, rng: random.Random
) -> Plan | None:
    by_load = sorted(fleet.generation, key=lambda worker: (worker.streams, rng.random()))
    return next(filter(None, (_if_room(worker, demand, "least_loaded") for worker in by_load)), None)


def pooled_hit_tokens(requests: Sequence[Request], capacity_blocks: int) -> int:
    """One cache that has each prompt the moment it arrives."""
    cache, hits = BlockCache(capacity_blocks, PrefixIndex(), slot=0), 0
    for request in requests:
        hits += cache.leading_blocks(request.blocks[: (request.prompt_tokens - 1) // BLOCK_TOKENS])
        cache.use(request.blocks)
    return hits * BLOCK_TOKENS


def load_ratio(cluster: Cluster) -> float:
    """The most seconds of work on one worker over the mean of its role, for the less even role."""
    roles = [role for role in (cluster.fleet.context, cluster.fleet.generation) if role]
    loads = [[cluster.workers[view.slot].work_seconds for view in role] for role in roles]
    return max(max(role) / mean(role) for role in loads)


def with_shared_prefixes(requests: Sequence[Request]) -> list[Request]:
    """Puts one of 64 system prompts of 2,000 to 16,000 tokens before each conversation. The k-th is 1/k as common."""
    rng = random.Random(0)
    prefixes = [tuple(rng.getrandbits(64) for _ in range(rng.randrange(4, 32))) for _ in range(64)]
    weights, changed = [1 / (rank + 1) for rank in range(len(prefixes))], []
    for request in requests:
        (prefix,) = random.Random(hash(request.blocks[:2])).choices(prefixes, weights)
        blocks = (*prefix, *(hash((prefix[0], block)) for block in request.blocks))
        changed.append(
            replace(request, prompt_tokens=request.prompt_tokens + len(prefix) * BLOCK_TOKENS, blocks=blocks)
        )
    return changed


def good_share(workload: Workload, profile: Profile, context: int, unloaded: CostModel) -> float:
    return 100 * Experiment(workload, profile, WORKERS, Policy(), Targets(unloaded)).simulate(context).good_share


def check_splits(trace: Sequence[TraceRequest], profile: Profile) -> bool:
    splits, met = (0, 2, 4, 8), True
    print(f"\nRequests within target under `auto`, by context workers of {WORKERS}:\n")
    print(f"| requests/s | {' | '.join(map(str, splits))} |\n|{' --- |' * (len(splits) + 1)}")
    for rate in RATES:
        workload = from_trace(trace, BLOCK_TOKENS, rate)
        shares = [good_share(workload, profile, context, profile.generation.cost) for context in splits]
        print(f"| {rate} | {' | '.join(f'{share:.1f}%' for share in shares)} |", flush=True)
        met &= min(shares) >= shares[0] - MAX_POINTS_LOST
    return met


def check_unlike_workers(trace: Sequence[TraceRequest], profile: Profile) -> bool:
    """Half of the workers prefill twice as fast, and half decode twice as fast."""
    cost = profile.generation.cost
    prefills = replace(cost, prefill_token=cost.prefill_token / 2, prefill_attention=cost.prefill_attention / 2)
    decodes = replace(cost.scaled(0.5), prefill_token=cost.prefill_token, prefill_attention=cost.prefill_attention)
    decodes = replace(decodes, transfer_token=cost.transfer_token)
    unlike = replace(
        profile, context=replace(profile.context, cost=prefills), generation=replace(profile.generation, cost=decodes)
    )

    def no_hand_offs(demand: Demand, *rest: Any) -> Plan | None:
        return place(replace(demand, may_transfer=False), *rest)

    print("\nOn unlike workers, requests within target and their mean time:\n")
    print("| requests/s | with hand-offs | without |\n| --- | --- | --- |")
    met = True
    for rate in (12, 18, 24):
        requests, shares, seconds = from_trace(trace[:2000], BLOCK_TOKENS, rate).requests, [], []
        for placer in (place, no_hand_offs):
            fleet = Cluster(unlike, WORKERS // 2, WORKERS // 2, Policy(), block_size=BLOCK_TOKENS, placer=placer)
            jobs = fleet.replay(requests)
            shares.append(100 * mean(map(Targets(cost).is_good, jobs)))
            seconds.append(mean(job.finished_at - job.arrived_at for job in jobs if job.finished_at))
        cells = (f"{share:.1f}%, {time:.2f} s" for share, time in zip(shares, seconds, strict=True))
        print(f"| {rate} | {' | '.join(cells)} |", flush=True)
        met &= shares[0] >= shares[1] and seconds[0] < seconds[1]
    return met


def check_routing(requests: Sequence[Request], profile: Profile) -> bool:
    capacity = WORKERS * (profile.generation.kv_total_tokens // BLOCK_TOKENS)
    pooled, prompts = pooled_hit_tokens(requests, capacity), sum(request.prompt_tokens for request in requests)
    print(f"{WORKERS} workers of {profile.generation.kv_total_tokens:,} cache tokens; profile: {profile.source}")
    print(f"One pooled cache hits {pooled / prompts:.1%} of prompt tokens\n")
    print("| policy | context + generation | hits, of pooled | top load / mean | index entries / fleet blocks |")
    print("| --- | --- | --- | --- | --- |")
    met = True
    runs: list[tuple[str, Placer, int]] = [("round robin", round_robin(), 0), ("least loaded", least_loaded, 0)]
    for name, placer, context in [*runs, ("Baton", place, 0), ("Baton", place, 4), ("Baton", place, 8)]:
        cluster = Cluster(profile, context, WORKERS - context, Policy(), block_size=BLOCK_TOKENS, placer=placer)
        hits = sum(job.cached_tokens for job in cluster.replay(requests))
        share, ratio, entries = hits / pooled if pooled else 1.0, load_ratio(cluster), len(cluster.directory.cached)
        print(f"| {name} | {context} + {WORKERS - context} | {share:.1%} | {ratio:.2f} | {entries:,} / {capacity:,} |")
        if placer is place:
            met &= share >= MIN_HIT_SHARE and ratio <= MAX_LOAD_RATIO and entries <= capacity
    return met


def placement_seconds(profile: Profile, *, full: bool) -> list[float]:
    """CPU time of the index's match and the placement. Every worker holds some of the prompt, and one all of it."""
    rng = random.Random(0)
    views = profile.fleet(*LARGE_FLEET)
    hashes = [rng.getrandbits(64) for _ in range(PROMPT_TOKENS // profile.generation.block_size)]
    directory = Directory()
    index = directory.cached
    for view in views:
        view.streams = view.max_streams if full else rng.randrange(1, 20)
        view.kv_tokens, view.prefill_tokens = rng.randrange(200_000), rng.randrange(20_000)
        index.store(view.slot, hashes[: rng.randrange(1, len(hashes))])
        index.store(view.slot, [rng.getrandbits(64) for _ in range(200)])
    index.store(views[-1].slot, hashes)
    fleet, demand, policy, samples = Snapshot(views), Demand(PROMPT_TOKENS, 500), Policy(), []
    for _ in range(1000):
        began = time.process_time()
        place(demand, directory.look_up(hashes), fleet, policy, rng)
        samples.append(time.process_time() - began)
    return samples


def check_speed(profile: Profile) -> bool:
    print(f"\nOne placement, {sum(LARGE_FLEET):,} workers, a prompt of {PROMPT_TOKENS:,} tokens:")
    met = True
    for name, full in (("with room", False), ("all full", True)):
        samples = placement_seconds(profile, full=full)
        p99 = quantiles(samples, n=100)[-1]
        print(f"  {name}: median {median(samples) * 1000:.2f} ms, p99 {p99 * 1000:.2f} ms")
        met &= p99 < MAX_PLACEMENT_SECONDS
    return met


def report_memory(workers: int, blocks_each: int) -> None:
    """No block is shared, which is the worst case. Then every cache is replaced three times over."""
    rng = random.Random(0)
    tracemalloc.start()
    index, sizes = PrefixIndex(), []
    held: dict[int, list[int]] = {}
    for _ in range(4):
        for slot in range(workers):
            index.remove(slot, held.get(slot, ()))
            held[slot] = [rng.getrandbits(64) for _ in range(blocks_each)]
            index.store(slot, held[slot])
        sizes.append((tracemalloc.get_traced_memory()[0] - sum(map(sys.getsizeof, held.values()))) / len(index))
    tracemalloc.stop()
    print(f"  {workers:,} workers, {len(index):,} blocks: {', '.join(f'{size:.0f}' for size in sizes)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    parser.add_argument("--cache-tokens", type=positive_int, help="of one worker (default: the profile's)")
    parser.add_argument("--rate", type=positive_float, help="requests/s (default: the trace's own)")
    args = parser.parse_args()
    try:
        trace = read_trace(args.trace)
        requests = from_trace(trace, BLOCK_TOKENS, args.rate).requests
    except (TraceError, SimulationError) as error:
        parser.error(str(error))
    profile = h100_estimate()
    worker = replace(profile.generation, kv_total_tokens=args.cache_tokens or profile.generation.kv_total_tokens)
    profile = replace(profile, context=worker, generation=worker)
    met = check_routing(requests, profile)
    print("\nWith more shared prefixes:")
    met &= check_routing(with_shared_prefixes(requests), profile)
    met &= check_splits(trace, profile) & check_unlike_workers(trace, profile) & check_speed(profile)
    print("\nIndex bytes a block, once filled and after each turnover of the caches:")
    report_memory(WORKERS, 6250)
    report_memory(sum(LARGE_FLEET), 100)
    print("\nAll targets met" if met else "\nA target was missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
