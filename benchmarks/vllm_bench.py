"""`python -m benchmarks.vllm_bench`: vLLM's own benchmark, against Baton and `vllm serve` in turns."""

import argparse
import contextlib
import json
import secrets
import signal
import statistics
from typing import NamedTuple

from baton.bench.arguments import positive_int
from baton.common.fork_proxy import SERVER_VARIABLE
from baton.common.forking import ForkServer, fork_environment
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import SYSTEMS, Systems, running
from harness.vllm_bench import vllm_bench

# The client has a fork server of its own, since a system's processes must all pause between its turns.
CLIENT_ENVIRONMENT = fork_environment("info") | {SERVER_VARIABLE: secrets.token_hex()}
FIGURES = {"output_throughput": "tokens/s", "median_ttft_ms": "median first token, ms", "p99_itl_ms": "p99 gap, ms"}


class Case(NamedTuple):
    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int
    input_spread_percent: int = 0  # how far a prompt's length may lie from `input_tokens`


CASES = (Case(200, 64, 1, 4), Case(200, 64, 8, 24), Case(200, 64, 32, 64), Case(1000, 128, 8, 16))


def parse_case(text: str) -> Case:
    return Case(*map(positive_int, text.split(",")))


def bench(url: str, setup: Setup, case: Case, seed: int) -> dict[str, float]:
    spread = json.dumps({"input": case.input_spread_percent / 100, "output": 0})
    flags = f"--max-concurrency={case.concurrency}", f"--seed={seed}", f"--random-range-ratio={spread}"
    return vllm_bench(
        url, setup.model, case.input_tokens, case.output_tokens, case.requests, *flags, environment=CLIENT_ENVIRONMENT
    )


def compare(setup: Setup, names: list[str], cases: list[Case], turns: int, known: Systems = SYSTEMS) -> None:
    """Each system is paused during the others' turns. Every turn has new prompts, so that none is cached."""
    print(f"| in, out, at once | system | {' | '.join(FIGURES.values())} | failed |\n{'| --- ' * (3 + len(FIGURES))}|")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(ForkServer(CLIENT_ENVIRONMENT))).ensure_running()
        systems = {}
        for name in names:
            systems[name] = stack.enter_context(running(name, Settings(in_process=True), setup, known))
            systems[name].pause()
        for number, case in enumerate(cases):
            results = {name: [] for name in systems}
            for turn in range(turns):
                for name, system in systems.items():
                    with system.resumed():
                        results[name].append(bench(system.url, setup, case, seed=number * turns + turn))
            for name in names:
                print(row(case, name, results[name], results[names[-1]]), flush=True)


def row(case: Case, name: str, results: list[dict], peers: list[dict]) -> str:
    """Medians of the turns. A ratio is to the peer's next turn, as the host drifts."""
    spread = f" ± {case.input_spread_percent}%" * bool(case.input_spread_percent)
    cells = [f"{case.input_tokens}{spread}, {case.output_tokens}, {case.concurrency}", name]
    for figure in FIGURES:
        value = statistics.median(each[figure] for each in results)
        ratio = statistics.median(ours[figure] / theirs[figure] for ours, theirs in zip(results, peers, strict=True))
        cells.append(f"{value:,.1f} ({ratio:.2f})")
    return f"| {' | '.join(cells)} | {sum(each['failed'] for each in results)} |"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", default=["baton", "vllm"], help="the last is the peer")
    parser.add_argument("--cases", type=parse_case, nargs="+", default=CASES, metavar="IN,OUT,AT_ONCE,REQUESTS")
    parser.add_argument("--turns", type=positive_int, default=3, help="for each system (default: %(default)s)")
    add_setup_arguments(parser)
    arguments = parser.parse_args()
    compare(setup_from(arguments), arguments.systems, arguments.cases, arguments.turns)
