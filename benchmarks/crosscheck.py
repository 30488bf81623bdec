"""`python -m benchmarks.crosscheck`: offers one schedule through `baton bench` and through aiperf, and compares."""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from baton.bench.arguments import positive_float, positive_int
from baton.bench.client import connect
from baton.bench.errors import BenchError
from baton.bench.files import write_json
from baton.bench.load import run_load, warm_up
from baton.bench.prompts import Prompts
from baton.bench.schedule import Schedule, poisson_schedule
from benchmarks.goodput.plan import parse_entry
from benchmarks.goodput.processes import StartError, stop
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import add_setup_arguments, setup_from
from benchmarks.goodput.systems import running
from benchmarks.tools import RESULTS, install_tool

AIPERF_VERSION = "0.13.0"
AIPERF_SPARE_SECONDS = 300

Figures = dict[str, float]


def figures(first_tokens: list[float], totals: list[float], output_tokens: list[int]) -> Figures:
    """Of the requests that completed."""
    if not totals:
        raise BenchError("no request completed")
    mean_gaps = (np.array(totals) - first_tokens) / (np.array(output_tokens) - 1)
    result = {"completed requests": float(len(totals)), "output tokens": float(sum(output_tokens))}
    for name, seconds in (("first token", first_tokens), ("mean gap", mean_gaps), ("whole request", totals)):
        result |= {f"{name} p{rank}, ms": round(float(np.percentile(seconds, rank)) * 1000, 1) for rank in (50, 90)}
    return result


async def with_baton_bench(url: str, model: str, schedule: Schedule) -> Figures:
    async with connect(url, model) as client:
        await warm_up(client)
        done = [outcome for outcome in (await run_load(client, schedule)).outcomes if outcome.error is None]
    return figures(
        [outcome.first_token_seconds or 0.0 for outcome in done],
        [outcome.total_seconds for outcome in done],
        [outcome.output_tokens for outcome in done],
    )


def with_aiperf(aiperf: Path, url: str, model: str, schedule: Schedule, log: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as output:
        trace = Path(folder, "schedule.jsonl")
        trace.write_text(_as_trace(schedule))
        command = [str(aiperf), "profile", "--url", url, "--model", model, "--endpoint-type", "completions"]
        command += ["--input-file", str(trace), "--custom-dataset-type", "mooncake-trace", "--fixed-schedule"]
        command += ["--streaming", "--extra-inputs", '{"ignore_eos": true, "temperature": 0}']
        command += ["--use-server-token-count", "--artifact-dir", folder, "--ui", "none"]
        # It shares the server's cores.
        command += ["--workers-max", "1", "--record-processors", "1", "--no-gpu-telemetry", "--no-server-metrics"]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            status = process.wait(schedule.arrivals[-1].seconds + AIPERF_SPARE_SECONDS)
        finally:
            stop(process)
        if status:
            raise BenchError(f"aiperf exited with status {status}; see {log}")
        records = [json.loads(line) for line in Path(folder, "profile_export.jsonl").read_text().splitlines()]
    done = [record["metrics"] for record in records if not record.get("error")]
    return figures(
        [metrics["time_to_first_token"]["value"] / 1000 for metrics in done],
        [metrics["request_latency"]["value"] / 1000 for metrics in done],
        [metrics["output_sequence_length"]["value"] for metrics in done],
    )


def _as_trace(schedule: Schedule) -> str:
    prompts = Prompts()
    lines = (
        {
            "timestamp": round(arrival.seconds * 1000),
            "text_input": prompts.body(arrival.request)["prompt"],
            "output_length": arrival.request.output_tokens,
        }
        for arrival in schedule.arrivals
    )
    return "".join(json.dumps(line) + "\n" for line in lines)


def crosscheck(args: argparse.Namespace) -> None:
    aiperf, setup = install_tool("aiperf", AIPERF_VERSION), setup_from(args)
    schedule = poisson_schedule("mixed", args.requests, args.rate, seed=0)
    setup.logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        settings = args.system.settings or Settings()
        url = args.url or stack.enter_context(running(args.system.system, settings, setup)).url
        ours = asyncio.run(with_baton_bench(url, setup.model, schedule))
        theirs = with_aiperf(aiperf, url, setup.model, schedule, setup.logs / "aiperf.log")
    conditions = {"system": args.url or args.system.label, "rate": args.rate, "requests": args.requests}
    write_json(args.output, conditions | {"baton bench": ours, f"aiperf {AIPERF_VERSION}": theirs})
    print("| | baton bench | aiperf |\n| --- | --- | --- |")
    for name in ours:
        print(f"| {name} | {ours[name]:,.0f} | {theirs[name]:,.0f} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crosscheck", description=__doc__)
    server = parser.add_mutually_exclusive_group()
    server.add_argument("--system", type=parse_entry, default="baton", help="the system to start (default: baton)")
    server.add_argument("--url", help="a server that is already running")
    parser.add_argument("--rate", type=positive_float, default=0.3, help="requests/s of the mixed workload")
    parser.add_argument("--requests", type=positive_int, default=15)
    parser.add_argument("--output", type=Path, default=RESULTS / "crosscheck.json")
    add_setup_arguments(parser)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        crosscheck(parser.parse_args())
    except (BenchError, StartError, subprocess.SubprocessError) as error:
        print(f"crosscheck: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
