"""`baton simulate`: replays a trace on each way to divide the workers between the roles, and names the best."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import track

from baton.bench.arguments import natural_int, positive_float, positive_int, share
from baton.cli.admin import KEY_HELP, with_key
from baton.common.sizes import parse_size
from baton.common.trace import TRACE_HELP, TraceError, read_trace
from baton.scheduling.views import Policy
from baton.simulate.errors import SimulationError
from baton.simulate.measured import load_profile
from baton.simulate.profile import Profile, h100_estimate
from baton.simulate.report import plot, sizing_advice, table
from baton.simulate.sizing import cache_needs
from baton.simulate.sweep import MAX_SPLITS, Experiment, advise, context_counts, possible_context_counts
from baton.simulate.targets import Targets
from baton.simulate.workload import from_trace

# Below this, starting processes takes longer than it saves.
PARALLEL_REQUESTS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    add("trace", type=Path, metavar="TRACE", help=TRACE_HELP)
    add("--rate", type=positive_float, help="requests/s (default: the trace's own)")
    add("--requests", type=positive_int, help="replay only this many requests")
    add("--conversations", type=positive_int, help="replay only this many conversations of a folder or archive")
    add("--shrink", type=positive_int, default=1, help="divide the trace's lengths by this, to fit a small model")

    add = parser.add_argument_group("fleet").add_argument
    add(
        "--workers",
        type=positive_int,
        default=8,
        help="number of workers, of both roles together; a data-parallel rank is one (default: %(default)s)",
    )
    add(
        "--context",
        type=natural_int,
        nargs="+",
        help=f"numbers of context workers to try (default: up to {MAX_SPLITS})",
    )
    add("--profile", help="a router's URL, or a saved reply of its /admin/cluster (default: an estimate for an H100)")
    add("--api-key", help=KEY_HELP)
    add("--overlap-transfers", action="store_true", help="workers go on decoding during a transfer, as with RDMA")
    add("--kv-ram", type=parse_size, default=0, metavar="SIZE", help="size of each worker's cache tier in RAM")
    add(
        "--kv-disk-size",
        type=parse_size,
        default=0,
        metavar="SIZE",
        help="size of a cache tier on disk that all workers share",
    )
    add(
        "--disaggregate",
        choices=("auto", "always"),
        default="auto",
        help="as for `baton router` (default: %(default)s)",
    )

    add = parser.add_argument_group("what counts as good").add_argument
    add(
        "--first-token-target",
        type=positive_float,
        help="seconds until the first token (default: as for `baton router`)",
    )
    add("--gap-target", type=positive_float, help="longest gap between tokens, in seconds (default: as for a worker)")
    add("--good-share", type=share, default=0.9, help="share of requests that must be good (default: %(default)s)")

    add = parser.add_argument
    add(
        "--processes",
        type=positive_int,
        default=os.cpu_count() or 1,
        help="simulations to run at once (default: one for each core)",
    )
    add(
        "--output",
        type=Path,
        default=Path("simulate.json"),
        help="file for the results; a plot is written beside it as .png",
    )


def run(args: argparse.Namespace) -> int:
    try:
        _check_flags(args)
        _simulate(args, _experiment(args))
    except (SimulationError, TraceError) as error:
        print(f"baton simulate: {error}", file=sys.stderr)
        return 1
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.context and max(args.context) >= args.workers:
        raise SimulationError(
            f"--context {max(args.context)} leaves no generation worker among --workers {args.workers}"
        )
    if args.output.suffix != ".json":
        raise SimulationError(f"--output must end in .json, but is {args.output}")
    if not args.output.parent.is_dir():
        raise SimulationError(f"cannot write {args.output}: {args.output.parent} is not a folder")
    if args.output.resolve() in (args.trace.resolve(), Path(args.profile or "").resolve()):
        raise SimulationError(f"--output would overwrite the input {args.output}")


def _experiment(args: argparse.Namespace) -> Experiment:
    trace = read_trace(args.trace, args.conversations)[: args.requests]
    profile = _profile(args)
    if not {0, *(args.context or ())} <= set(possible_context_counts(args.workers, profile)):
        raise SimulationError(
            f"--workers and --context must count whole groups: the profile's have {profile.context.group_size} "
            f"context or {profile.generation.group_size} generation workers"
        )
    return Experiment(
        from_trace(trace, profile.generation.block_size, args.rate, args.shrink),
        profile,
        args.workers,
        Policy(args.disaggregate == "always", args.first_token_target),
        Targets(profile.generation.cost, args.first_token_target, args.gap_target),
    )


def _profile(args: argparse.Namespace) -> Profile:
    if args.profile and args.profile.startswith(("http://", "https://")):
        profile = load_profile(*with_key(args.profile, args.api_key)[:2])
    else:
        profile = load_profile(args.profile) if args.profile else h100_estimate()
    context, generation = (
        replace(worker, gap_target=args.gap_target, pace=None) if args.gap_target else worker
        for worker in (profile.context, profile.generation)
    )
    if (args.kv_ram or args.kv_disk_size) and not generation.kv_bytes_per_token:
        raise SimulationError("a tier's size needs a profile that gives kv_total_bytes")
    tiers = (size // max(1, generation.kv_bytes_per_token) for size in (args.kv_ram, args.kv_disk_size))
    return Profile(profile.source, context, generation, profile.overlaps_transfers or args.overlap_transfers, *tiers)


def _simulate(args: argparse.Namespace, experiment: Experiment) -> None:
    requests, rate = len(experiment.workload.requests), experiment.workload.rate
    print(f"{requests:,} requests {f'at {rate:.3g} a second' if rate else 'at once'} on {args.workers:,} workers")
    print(f"Profile: {experiment.profile.source}", flush=True)
    counts = sorted({0, *(args.context or context_counts(args.workers, experiment.profile))})
    sweep = experiment.sweep(counts, args.processes if requests >= PARALLEL_REQUESTS else 1)
    stderr = Console(stderr=True)
    splits = list(
        track(sweep, "Simulating", len(counts), console=stderr, transient=True, disable=not stderr.is_terminal)
    )
    advice = advise(splits, args.good_share)
    Console().print(table(splits))
    print(advice)
    needs = cache_needs(experiment.workload)
    print(sizing_advice(needs, experiment.profile.generation, args.workers))

    results = {"profile": experiment.profile, "requests": requests, "rate": rate, "splits": splits, "advice": advice}
    results["cache_needs"] = needs
    try:
        args.output.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    except OSError as error:
        raise SimulationError(f"cannot write {args.output}: {error.strerror}") from error
    picture = args.output.with_suffix(".png")
    plot(picture, splits, args.good_share)
    print(f"Wrote {args.output} and {picture}")
