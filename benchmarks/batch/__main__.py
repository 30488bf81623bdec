"""`python -m benchmarks.batch`: interactive requests beside a batch, and batches alone, on Baton and on vLLM."""

import argparse
import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from baton.bench.arguments import positive_float, positive_int
from baton.bench.calibration import Calibration
from baton.bench.errors import BenchError
from baton.bench.files import read_json, write_json
from baton.bench.goodput import Targets
from baton.bench.workloads import SHORT_PROMPT_TOKENS
from benchmarks.batch import alone, beside, workload
from benchmarks.batch.report import alone_report, beside_report
from benchmarks.goodput.measure import calibrate_on_plain_vllm
from benchmarks.goodput.processes import Server, StartError
from benchmarks.goodput.settings import Settings, parse_settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import SYSTEMS, Launcher, System, baton, running

PARTS = ("beside", "distinct", "prefixes")
_ENDLESS = {"vllm": beside.with_low_priority, "baton": beside.through_batch_api}
_SMALL_WINDOW = 2 * workload.PREFIX_TOKENS
_NULL_BLOCK_TOKENS = 128  # vLLM keeps one block of each cache empty


def _vllm_with_priorities(launcher: Launcher) -> Server:
    flags = ["--scheduling-policy=priority", *launcher.settings.scheduler_flags()]
    return launcher.vllm("server", launcher.setup.cores, flags)


def _baton_with_small_cache(launcher: Launcher) -> Server:
    setup = launcher.setup
    return baton(launcher, [f"--kv-cache-size={setup.cache_bytes_per_core}", f"--max-model-len={setup.max_model_len}"])


_SYSTEMS = {"vllm": _vllm_with_priorities, "baton": SYSTEMS["baton"], "baton-small-cache": _baton_with_small_cache}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.batch", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--parts", choices=PARTS, nargs="+", default=PARTS, help="which to run")
    add("--systems", choices=_ENDLESS, nargs="+", default=list(_ENDLESS), help="the first one's speed sets the loads")
    add("--turns", type=positive_int, default=1, help="for each system, in each part")
    add("--seconds", type=positive_float, default=30, help="beside: the length of each window")
    add("--loads", type=positive_float, nargs="+", default=[0.3, 0.7], help="beside: shares of the batch's speed")
    add("--peer", type=parse_settings, default="in_process=true", help="beside: as in batch=200,in_process=true")
    add("--calibration", type=Path, default="build/batch-calibration.json", help="beside: it is made if it is missing")
    add("--lines", type=positive_int, default=96, help="distinct: the lines of the batch")
    add("--prefixes", type=positive_int, default=16, help="prefixes: how many; each system caches half of them")
    add("--lines-per-prefix", type=positive_int, default=5, help="prefixes: the lines that share each")
    add_setup_arguments(parser)
    return parser.parse_args()


def run(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    setup, systems = setup_from(args), dict[str, System]()

    def turn_of(name: str, setup: Setup = setup) -> contextlib.AbstractContextManager[None]:
        """A system starts at its first turn, and is paused during the others'."""
        if name not in systems:
            print(f"starting {name}", file=sys.stderr)
            settings = args.peer if name == "vllm" else Settings()
            systems[name] = stack.enter_context(running(name, settings, setup, _SYSTEMS))
        return systems[name].resumed()

    def run_alone(name: str, setup: Setup, bodies: Callable[[], list[dict]]) -> dict[str, list[alone.Finished]]:
        results = {system: [] for system in args.systems}
        for system in args.systems * args.turns:
            print(f"{system}: a batch alone", file=sys.stderr)
            if system == "vllm":
                results[system].append(alone.on_run_batch(setup, bodies()))
                continue
            with turn_of(name, setup):
                results[system].append(alone.on_baton(systems[name].url, bodies()))
        return results

    if "beside" in args.parts:
        contest = beside.Contest(setup.model, _targets(args.calibration, setup), args.loads, args.seconds)
        for turn in range(args.turns):
            for name in args.systems:
                with turn_of(name):
                    asyncio.run(contest.take_turn(name, systems[name].url, _ENDLESS[name], seed=turn))
        print(beside_report(contest), flush=True)
    if "distinct" in args.parts:
        bodies = partial(workload.distinct_chats, setup.model, args.lines)
        print(alone_report(f"{args.lines} distinct prompts", run_alone("baton", setup, bodies)), flush=True)
    if "prefixes" in args.parts:
        tokens_per_core = max(_SMALL_WINDOW, args.prefixes * workload.PREFIX_TOKENS // 2 // len(setup.cores))
        small = replace(setup, max_model_len=_SMALL_WINDOW).with_cache(tokens_per_core + _NULL_BLOCK_TOKENS)
        bodies = partial(workload.chats_with_shared_prefixes, setup.model, args.prefixes, args.lines_per_prefix)
        label = f"{args.prefixes} prefixes, {args.lines_per_prefix} lines each"
        print(alone_report(label, run_alone("baton-small-cache", small, bodies)), flush=True)


def _targets(path: Path, setup: Setup) -> Targets:
    if not path.exists():
        write_json(path, calibrate_on_plain_vllm(setup, [SHORT_PROMPT_TOKENS]))
    calibration = read_json(path, Calibration)
    calibration.check_covers(setup.model, [SHORT_PROMPT_TOKENS])
    return Targets(calibration)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    try:
        with contextlib.ExitStack() as servers:
            run(parse_arguments(), servers)
    except (BenchError, StartError) as error:
        sys.exit(f"batch: {error}")
