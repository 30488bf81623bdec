"""`python -m benchmarks.goodput`: calibrate, sweep the peers, compare and report."""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path

from baton.bench.arguments import natural_int, positive_int
from baton.bench.calibration import Calibration
from baton.bench.errors import BenchError
from baton.bench.workloads import LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, WORKLOADS
from benchmarks.goodput import stages
from benchmarks.goodput.candidates import candidates
from benchmarks.goodput.plan import Plan, parse_entry, parse_load, scaled
from benchmarks.goodput.processes import StartError
from benchmarks.goodput.setup import add_setup_arguments, setup_from
from benchmarks.goodput.systems import SYSTEMS
from benchmarks.tools import RESULTS

# The sweep tunes for the longest gap. By the mean time per token, vLLM does far better with large steps.
_LARGE_STEPS = "vllm:batch=2048,threshold=104,in_process=true"
# The three strongest take turns with each other.
SYSTEMS_COMPARED = ("vllm", _LARGE_STEPS, "baton", "replicas", "baton-unsplit", "pd-fixed", "pd-shipped")
# In the order of trying, and `scaled`. A rate that could be the goodput by neither rule is left out.
LOADS_COMPARED = (
    "mixed=0.87,1.15,1.45,1.8,2.2,0.6,0.35/36x3",
    "chat=1.55,1.85,2.2,2.7,1.3,1.05,0.85/96x2",
    "short=3,3.8,4.8,6,2.2,1.4/72x2",
    "n4=0.35,0.5,0.7,0.95,0.2/15x2",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
    add = parser.add_argument
    add(
        "stage",
        nargs="?",
        default="compare",
        choices=["calibrate", "sweep", "compare", "report"],
        help="compare (the default) first calibrates and sweeps if that has not been done, and ends with the report",
    )
    add(
        "--systems",
        type=parse_entry,
        nargs="+",
        metavar="NAME[:SETTINGS]",
        help=f"of {', '.join(SYSTEMS)}; settings as in batch=96,threshold=48,policy=round_robin,in_process=true",
    )
    add(
        "--loads",
        type=parse_load,
        nargs="*",
        metavar="WORKLOAD=RATES[/REQUESTSxSEEDS]",
        help="as in mixed=0.4,0.8/30x2; 45x3 if not given",
    )
    add("--every-rate", action="store_true", help="also run rates above one that failed and below one that held")
    add("--real-time", action="store_true", help="sit out the stretches in which no request is in flight")
    add("--unloaded-repeats", type=natural_int, default=2, help="lone requests of a length in a round; 0 for none")
    add("--bursts", choices=WORKLOADS, nargs="*", default=["short"], help="workloads for saturated tokens/s")
    add("--burst-requests", type=positive_int, default=48)
    add("--rounds", type=positive_int, default=Plan.rounds, help="turns at the lone requests and at each burst")
    add("--together", type=positive_int, default=Plan.together, help="systems that take turns; each needs 6 GB")
    add("--confirm", type=natural_int, default=300, help="requests in one run that must confirm a goodput; 0 for none")
    add("--append", action="store_true", help="add to the stage's results instead of replacing them")
    add("--results", type=Path, default=RESULTS, help="folder of all results")
    add_setup_arguments(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    folder = stages.Folder(args.results)
    if args.stage == "sweep" and bool(args.systems) != bool(args.loads):
        raise BenchError("give a sweep both --systems and --loads, or neither")
    if args.stage == "report":
        stages.report(folder)
        return
    setup = setup_from(args)
    if args.stage == "calibrate" or not folder.calibration.exists():
        stages.calibrate(folder, setup)
    targets = stages.read_targets(folder, setup)
    sweep_plan = partial(Plan, skip_idle=not args.real_time, together=args.together)
    if args.stage == "sweep" and args.systems:
        stages.sweep(folder, setup, args.systems, sweep_plan(tuple(args.loads)), args.append)
    elif args.stage == "sweep" or (args.stage == "compare" and not folder.settings.exists()):
        for number, (load, entries) in enumerate(candidates(targets).items()):
            stages.sweep(folder, setup, entries, sweep_plan((load,)), append=number > 0)
    if args.stage == "compare":
        entries = args.systems or list(map(parse_entry, SYSTEMS_COMPARED))
        stages.compare(folder, setup, entries, _comparison_plan(args, targets.calibration), args.append)
        stages.report(folder)


def _comparison_plan(args: argparse.Namespace, calibration: Calibration) -> Plan:
    usual_loads = [scaled(parse_load(load), calibration) for load in LOADS_COMPARED]
    return Plan(
        loads=tuple(usual_loads if args.loads is None else args.loads),
        bisect=not args.every_rate,
        skip_idle=not args.real_time,
        unloaded_lengths=(SHORT_PROMPT_TOKENS, LONG_PROMPT_TOKENS),
        unloaded_repeats=args.unloaded_repeats,
        burst_workloads=tuple(args.bursts),
        burst_requests=args.burst_requests,
        rounds=args.rounds,
        together=args.together,
        confirm_requests=args.confirm,
    )


def main() -> int:
    # The servers are in sessions of their own, so only an orderly exit stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(build_parser().parse_args())
    except (BenchError, StartError) as error:
        print(f"goodput: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
