"""Placement against its targets: prefix hits, load balance, time for one placement, and the index's memory."""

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

from baton.bench.arguments import positive_float, positive_int
from baton.common.trace import BLOCK_TOKENS, TraceError, read_trace
from baton.scheduling.placement import Demand, Plan, Policy, Snapshot, WorkerView, place
from baton.scheduling.prefix_index import Match, PrefixIndex
from baton.simulate.cache import BlockCache
from baton.simulate.cluster import Cluster, Placer
from baton.simulate.errors import SimulationError
from baton.simulate.profile import Profile, h100_estimate
from baton.simulate.request import Request
from baton.simulate.workload import from_trace

WORKERS = 16
MIN_HIT_SHARE = 0.9
MAX_LOAD_RATIO = 1.3
LARGE_FLEET = (250, 750)
PROMPT_TOKENS = 12_000
MAX_PLACEMENT_SECONDS = 1e-3


def _if_room(worker: WorkerView, demand: Demand, reason: str) -> Plan | None:
    fits = worker.kv_tokens + demand.room(worker.cache) <= worker.kv_total_tokens
    return Plan(None, worker, demand.prompt_tokens, reason) if fits else None


def round_robin() -> Placer:
    turns = itertools.count()

    def choose(demand: Demand, match: Match, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
        in_turn = (fleet.generation[next(turns) % len(fleet.generation)] for _ in fleet.generation)
        return next(filter(None, (_if_room(worker, demand, "round_robin") for worker in in_turn)), None)

    return choose


def least_loaded(demand: Demand, match: Match, fleet: Snapshot, policy: Policy, rng: random.Random) -> Plan | None:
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
        share, ratio, entries = hits / pooled if pooled else 1.0, load_ratio(cluster), len(cluster.index)
        print(f"| {name} | {context} + {WORKERS - context} | {share:.1%} | {ratio:.2f} | {entries:,} / {capacity:,} |")
        if placer is place:
            met &= share >= MIN_HIT_SHARE and ratio <= MAX_LOAD_RATIO and entries <= capacity
    return met


def placement_seconds(profile: Profile, *, full: bool) -> list[float]:
    """CPU time of the index's match and the placement. Every worker holds some of the prompt, and one all of it."""
    rng = random.Random(0)
    views = profile.fleet(*LARGE_FLEET)
    hashes = [rng.getrandbits(64) for _ in range(PROMPT_TOKENS // profile.generation.block_size)]
    index = PrefixIndex()
    for view in views:
        view.streams = view.max_streams if full else rng.randrange(1, 20)
        view.kv_tokens, view.prefill_tokens = rng.randrange(200_000), rng.randrange(20_000)
        index.store(view.slot, hashes[: rng.randrange(1, len(hashes))])
        index.store(view.slot, [rng.getrandbits(64) for _ in range(200)])
    index.store(views[-1].slot, hashes)
    fleet, demand, policy, samples = Snapshot(views), Demand(PROMPT_TOKENS, 500), Policy(), []
    for _ in range(1000):
        began = time.process_time()
        place(demand, index.match(hashes), fleet, policy, rng)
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
        requests = from_trace(read_trace(args.trace), BLOCK_TOKENS, args.rate).requests
    except (TraceError, SimulationError) as error:
        parser.error(str(error))
    profile = h100_estimate()
    worker = replace(profile.generation, kv_total_tokens=args.cache_tokens or profile.generation.kv_total_tokens)
    met = check_routing(requests, replace(profile, context=worker, generation=worker)) & check_speed(profile)
    print("\nIndex bytes a block, once filled and after each turnover of the caches:")
    report_memory(WORKERS, 6250)
    report_memory(sum(LARGE_FLEET), 100)
    print("\nAll targets met" if met else "\nA target was missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
