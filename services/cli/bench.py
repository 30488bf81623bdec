"""`baton bench`: measures the goodput of any OpenAI-compatible server."""

import argparse
import asyncio
import os
import sys
from pathlib import Path

from baton.bench.arguments import natural_int, positive_float, positive_int, share
from baton.bench.calibration import Calibration, calibrate, lengths_to_calibrate
from baton.bench.client import Client, connect
from baton.bench.display import print_summary, showing_progress
from baton.bench.errors import BenchError
from baton.bench.files import read_json, write_json
from baton.bench.goodput import Targets
from baton.bench.load import Run, run_load, warm_up
from baton.bench.plot import plot
from baton.bench.schedule import Schedule, poisson_schedule, trace_schedule
from baton.bench.summary import summarize
from baton.bench.workloads import WORKLOADS
from baton.common.trace import TRACE_HELP, TraceError, read_trace

DEFAULT_RATES = (0.25, 0.5, 1.0)
CALIBRATION_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server, with or without /v1 (default: %(default)s)")
    add("--model", help="the model to ask for (default: the first that the server lists)")
    add("--api-key", default=os.environ.get("BATON_API_KEY"), help="bearer token (default: $BATON_API_KEY)")
    add("--timeout", type=positive_float, default=120.0, help="seconds that a request may take (default: %(default)s)")

    load = parser.add_argument_group("load")
    source = load.add_mutually_exclusive_group()
    source.add_argument(
        "--workload", choices=WORKLOADS, help="the prompts to send, with Poisson arrivals (default: mixed)"
    )
    source.add_argument("--trace", type=Path, help=TRACE_HELP)
    add = load.add_argument
    add("--shrink", type=positive_int, help="divide a trace's lengths by this, to fit a small model")
    add("--conversations", type=positive_int, help="replay only this many conversations of a folder or archive")
    add("--rates", type=positive_float, nargs="+", help="requests/s (default: 0.25 0.5 1, or the trace's own)")
    add(
        "--seeds",
        type=natural_int,
        nargs="+",
        help="seeds for the arrival times; each rate runs once with each (default: 0)",
    )
    add("--requests", type=positive_int, default=45, help="requests in one run (default: %(default)s)")
    add("--skip-idle", action="store_true", help="jump to the next arrival whenever nothing is in flight")

    add = parser.add_argument_group("what counts as good").add_argument
    add(
        "--calibration", type=Path, help="file with the server's times when idle; measured and written if it is missing"
    )
    add("--calibrate-only", action="store_true", help="measure again, write the --calibration file and stop")
    add(
        "--first-token-factor",
        type=positive_float,
        default=5.0,
        help="a good first token takes at most this many times its time on an idle server (default: 5)",
    )
    add(
        "--gap-factor",
        type=positive_float,
        default=8.0,
        help="a good gap is at most this many times the gap on an idle server (default: 8)",
    )
    add("--good-share", type=share, default=0.9, help="share of requests that must be good (default: 0.9)")

    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench.json"),
        help="file for the results; a plot is written beside it as .png",
    )


def run(args: argparse.Namespace) -> int:
    try:
        _check_flags(args)
        asyncio.run(_bench(args, _schedules(args)))
    except (BenchError, TraceError) as error:
        print(f"baton bench: {error}", file=sys.stderr)
        return 1
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.calibrate_only and not args.calibration:
        raise BenchError("--calibrate-only needs a --calibration file to write")
    if (args.shrink or args.conversations) and not args.trace:
        raise BenchError(f"--{'shrink' if args.shrink else 'conversations'} applies only to a --trace")
    if args.seeds and args.trace:
        raise BenchError("--seeds does not apply to a --trace, which has its own arrival times")
    if args.output.suffix != ".json":
        raise BenchError(f"--output must end in .json, but is {args.output}")
    if args.calibration and args.calibration.resolve() == args.output.resolve():
        raise BenchError("--output would overwrite the --calibration file")


def _schedules(args: argparse.Namespace) -> list[Schedule]:
    if args.trace:
        trace = read_trace(args.trace, args.conversations)[: args.requests]
        return [trace_schedule(trace, rate, args.shrink or 1) for rate in args.rates or [None]]
    return [
        poisson_schedule(args.workload or "mixed", args.requests, rate, seed)
        for rate in args.rates or DEFAULT_RATES
        for seed in args.seeds or [0]
    ]


async def _bench(args: argparse.Namespace, schedules: list[Schedule]) -> None:
    runs: list[Run] = []
    async with connect(args.url, args.model, args.api_key, args.timeout) as client:
        await warm_up(client)
        lengths = [arrival.request.prompt_tokens for arrival in schedules[0].arrivals]
        calibration = await _calibration(args, client, lengths)
        if args.calibrate_only:
            return
        targets = Targets(calibration, args.first_token_factor, args.gap_factor, args.good_share)
        for schedule in schedules:
            with showing_progress(schedule, targets) as advance:
                runs.append(await run_load(client, schedule, advance, args.skip_idle))
            summary = summarize(runs, targets)
            write_json(args.output, {"model": client.model, "targets": targets, "summary": summary, "runs": runs})
    print_summary(summary)
    picture = args.output.with_suffix(".png")
    plot(picture, {schedules[0].workload: {client.model: summary}}, targets.good_share)
    print(f"Wrote {args.output} and {picture}")


async def _calibration(args: argparse.Namespace, client: Client, lengths: list[int]) -> Calibration:
    if args.calibration and args.calibration.exists() and not args.calibrate_only:
        calibration = read_json(args.calibration, Calibration)
        calibration.check_covers(client.model, lengths)
    else:
        print("Measuring unloaded times", file=sys.stderr)
        calibration = await calibrate(client, lengths_to_calibrate(lengths), CALIBRATION_REPEATS)
        if args.calibration:
            write_json(args.calibration, calibration)
    for point in calibration.points:
        first_token, gap = point.first_token_seconds * 1000, point.gap_seconds * 1000
        print(f"Unloaded, {point.prompt_tokens} prompt tokens: first token {first_token:.0f} ms, gap {gap:.1f} ms")
    return calibration
