"""`python -m benchmarks.vllm_bench`: vLLM's own benchmark, against Baton and `vllm serve` in turns."""

import argparse
import contextlib
import signal
import statistics
from typing import NamedTuple

from baton.bench.arguments import positive_int
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import running
from harness.vllm_bench import vllm_bench

SYSTEMS = {"baton": Settings(), "vllm": Settings(in_process=True)}
FIGURES = {"output_throughput": "tokens/s", "median_ttft_ms": "median first token, ms", "p99_itl_ms": "p99 gap, ms"}


class Case(NamedTuple):
    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int


CASES = (Case(200, 64, 1, 4), Case(200, 64, 8, 24), Case(200, 64, 32, 64), Case(1000, 128, 8, 16))


def parse_case(text: str) -> Case:
    return Case(*map(positive_int, text.split(",")))


def bench(url: str, setup: Setup, case: Case, seed: int) -> dict[str, float]:
    flags = f"--max-concurrency={case.concurrency}", f"--seed={seed}"
    return vllm_bench(url, setup.model, case.input_tokens, case.output_tokens, case.requests, *flags)


def compare(setup: Setup, cases: list[Case], turns: int) -> None:
    """Each system is paused during the other's turn. Every turn has new prompts, so that none is cached."""
    print(f"| in, out, at once | {' | '.join(FIGURES.values())} | failed |\n{'| --- ' * (2 + len(FIGURES))}|")
    with contextlib.ExitStack() as stack:
        systems = {}
        for name, settings in SYSTEMS.items():
            systems[name] = stack.enter_context(running(name, settings, setup))
            systems[name].pause()
        for number, case in enumerate(cases):
            results = {name: [] for name in systems}
            for turn in range(turns):
                for name, system in systems.items():
                    with system.resumed():
                        results[name].append(bench(system.url, setup, case, seed=number * turns + turn))
            cells = [", ".join(map(str, case[:3]))]
            for figure in FIGURES:
                ours, theirs = (statistics.median(each[figure] for each in results[name]) for name in SYSTEMS)
                cells.append(f"{ours:,.1f} / {theirs:,.1f} = {ours / theirs:.2f}")
            cells.append(" / ".join(str(sum(each["failed"] for each in results[name])) for name in SYSTEMS))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=parse_case, nargs="+", default=CASES, metavar="IN,OUT,AT_ONCE,REQUESTS")
    parser.add_argument("--turns", type=positive_int, default=3, help="for each system (default: %(default)s)")
    add_setup_arguments(parser)
    arguments = parser.parse_args()
    compare(setup_from(arguments), arguments.cases, arguments.turns)
