"""`python -m benchmarks.agents TRACE SYSTEM=RATES ...`: agent conversations in caches of a third of their size.

Rates are what the conversations would offer if replies took no time. A system's are tried in the order given, and a
run ends as soon as it has too many bad requests to hold.
"""

import argparse
import asyncio
import contextlib
import signal
import time
from pathlib import Path

from msgspec.structs import replace as changed

from baton.bench.arguments import positive_float, positive_int
from baton.bench.calibration import Calibration, calibrate
from baton.bench.client import connect
from baton.bench.files import read_json, write_json
from baton.bench.goodput import Targets
from baton.bench.load import run_load, warm_up
from baton.bench.outcome import Outcome
from baton.bench.schedule import Schedule
from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from benchmarks.agents.systems import AGENT_SYSTEMS
from benchmarks.agents.workload import BLOCK, WINDOW, conversations, schedule_of, unbounded
from benchmarks.goodput.candidates import candidates
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import running

CALIBRATED_LENGTHS = (100, 600, 1200, 2100)
HEADERS = ("system", "offered/s", "achieved/s", "requests", "good", "slow / stalled / failed", "computed tokens")


class Decided(Exception):
    pass


def parse_system(text: str) -> tuple[str, list[float]]:
    name, _, rates = text.partition("=")
    if name not in AGENT_SYSTEMS:
        raise argparse.ArgumentTypeError(f"unknown system {name!r}; choose from {', '.join(AGENT_SYSTEMS)}")
    return name, [positive_float(rate) for rate in rates.split(",")]


def targets_of(path: Path, setup: Setup) -> Targets:
    async def measure(url: str) -> Calibration:
        async with connect(url, setup.model) as client:
            await warm_up(client)
            return await calibrate(client, CALIBRATED_LENGTHS, 3)

    if not path.exists():
        with running("vllm-one-core", Settings(), setup) as system:
            write_json(path, asyncio.run(measure(system.url)))
    return Targets(read_json(path, Calibration))


def settings_of(name: str, targets: Targets) -> Settings:
    """A peer has the middle one of the step sizes that the goodput sweep tries."""
    if name.startswith("baton"):
        return Settings()
    kind = "vllm" if name == "vllm" else "replicas"
    entries = [entry for group in candidates(targets).values() for entry in group if entry.system == kind]
    return changed(entries[1].settings, policy=None if kind == "vllm" else "cache_aware")


async def offer(url: str, setup: Setup, schedule: Schedule, targets: Targets) -> tuple[list[Outcome], float]:
    outcomes: list[Outcome] = []

    def note(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if sum(targets.judge(each) != "good" for each in outcomes) > (1 - targets.good_share) * len(schedule.arrivals):
            raise Decided

    async with connect(url, setup.model, timeout_seconds=300) as client:
        await warm_up(client)
        began = time.monotonic()
        try:
            await run_load(client, schedule, note)
        except* Decided:
            pass
        return outcomes, time.monotonic() - began


def cells(outcomes: list[Outcome], seconds: float, schedule: Schedule, targets: Targets) -> list[str]:
    verdicts, least = [targets.judge(each) for each in outcomes], sum(unbounded(schedule, CPU_BLOCK_SIZE)[0])
    computed = sum((each.server_prompt_tokens or 0) - (each.cached_tokens or 0) for each in outcomes)
    is_whole = len(outcomes) == len(schedule.arrivals)
    return [
        f"{schedule.rate:g}",
        f"{len(outcomes) / seconds:.2f}",
        f"{len(outcomes)}{'' if is_whole else ', ended early'}",
        f"{verdicts.count('good') / len(verdicts):.0%}",
        " / ".join(str(verdicts.count(each)) for each in ("slow_first_token", "stalled", "failed")),
        f"{computed:,}" + f" ({computed / least:.2f} times the unbounded cache's)" * is_whole,
    ]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    parser.add_argument("trace", type=Path, help="a folder or archive of agent conversations")
    parser.add_argument("systems", type=parse_system, nargs="+", help=f"as in baton=1,2; of {', '.join(AGENT_SYSTEMS)}")
    parser.add_argument("--conversations", type=positive_int, default=12)
    parser.add_argument("--turns", type=positive_int, default=25)
    parser.add_argument("--calibration", type=Path, default=Path("build/agents-calibration.json"))
    add_setup_arguments(parser)
    parser.set_defaults(max_model_len=WINDOW)
    args = parser.parse_args()

    trace, setup = conversations(args.trace, args.conversations, args.turns), setup_from(args)
    least, working_set = unbounded(schedule_of(trace, 1), BLOCK)
    blocks = max(working_set // 3 // len(setup.cores), setup.max_model_len) // BLOCK + 1  # one is vLLM's null block
    setup = setup.with_cache(blocks * BLOCK)
    targets = targets_of(args.calibration, setup)
    print(f"{len(trace)} requests have {working_set:,} distinct tokens.")
    print(f"An unbounded cache computes {sum(least):,} with the peers' blocks. The ratios are to one with Baton's.")
    print(f"Each core's engine caches {(blocks - 1) * BLOCK:,} tokens.\n")
    print(f"| {' | '.join(HEADERS)} |\n{'| --- ' * len(HEADERS)}|", flush=True)
    for name, rates in args.systems:
        with running(name, settings_of(name, targets), setup, AGENT_SYSTEMS) as system:
            for schedule in (schedule_of(trace, rate) for rate in rates):
                row = cells(*asyncio.run(offer(system.url, setup, schedule, targets)), schedule, targets)
                print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
