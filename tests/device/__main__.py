"""`make check-gpu`: checks Baton on this machine's GPUs, or else its CPUs, and prints a report to paste into a bug."""

import argparse
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import pytest

from baton.cli.doctor import Finding, transfer_finding
from baton.cli.machine import visible_gpus
from baton.cli.main import parse
from baton.cli.models import flag_value
from baton.common.versions import versions
from baton.scheduling.cost import CostModel
from harness.cluster import Cluster, baton_up
from harness.programs import ROOT, ProgramFailed, run
from tests.device import answers
from tests.device.verdicts import Judge, not_handed_off, not_moved
from tests.support.reference import vllm_serve
from tests.support.tiny_models import build_model

_CLUSTER = ("--context=1", "--generation=1", "--disaggregate=always")
_ONE_WORKER = ("--context=0", "--generation=1")
_GROUP = "--generation-args=--data-parallel-size=2 --enable-expert-parallel"
_MEAN_PROMPT_TOKENS = 470  # of the mixed workload
_PREFILL_LOAD = 0.5


def main() -> int:
    parser = argparse.ArgumentParser("make check-gpu ARGS=", description=__doc__, epilog="Other flags go to baton up.")
    parser.add_argument("--load-seconds", type=float, default=30, help="length of the goodput run (default: 30)")
    parser.add_argument("--report", type=Path, default=ROOT / "build/check-gpu.txt")
    parser.add_argument(
        "--group",
        action=argparse.BooleanOptionalAction,
        default=len(visible_gpus()) > 1,
        help="also check a data-parallel group, with a tiny random mixture of experts (default: if there are two GPUs)",
    )
    args, flags = parser.parse_known_args()
    args.report.parent.mkdir(parents=True, exist_ok=True)
    failures = 0
    with args.report.open("w") as report, tempfile.TemporaryDirectory() as folder:

        def say(line: object) -> None:
            for output in (sys.stdout, report):
                print(line, file=output, flush=True)

        say("\n".join(describe_machine()))
        for run_flags, load_seconds in runs(flags, args.load_seconds, Path(folder) if args.group else None):
            given = parse(["up", *run_flags])
            say(f"\n{given.model}: {' '.join([*workers_for(given), *given.vllm_args, *given.generation_args])}")
            for result in check(run_flags, load_seconds):
                say(result)
                failures += isinstance(result, Finding) and bool(result.mend) and not result.is_warning
        say(f"\n{failures} checks failed" if failures else "\nAll checks passed")
    print(f"The report is in {args.report}")
    return int(failures > 0)


def runs(flags: list[str], load_seconds: float, group_folder: Path | None) -> Iterator[tuple[list[str], float]]:
    """The flags of each cluster to check, and the length of its goodput run."""
    # Only float32 can show that seeds give the same tokens, and only the model's own dtype has the usual kernels.
    dtypes = [dtype] if (dtype := flag_value(flags, "--dtype")) else ["float32", "auto"]
    for each in dtypes:
        yield flags if dtype else [*flags, f"--dtype={each}"], load_seconds if each == dtypes[-1] else 0
    if group_folder:
        model = build_model("experts", group_folder / "tiny-experts")
        yield from (([str(model), f"--dtype={each}", _GROUP], 0) for each in dtypes)


def workers_for(given: argparse.Namespace) -> tuple[str, ...]:
    return _ONE_WORKER if given.context == 0 else _CLUSTER


def describe_machine() -> Iterator[str]:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("baton", "torch", "nixl"))
    vllm = f"{versions().vllm_distribution} {versions().vllm}"
    yield f"{libraries}, {vllm}, Python {platform.python_version()}, {platform.platform()}"
    if visible_gpus():
        yield run("nvidia-smi", "--query-gpu=index,name,memory.total,driver_version", "--format=csv,noheader").strip()
    else:
        yield "No GPU is in use: these are results for CPUs" + (
            ", as vLLM is a CPU build" * bool(shutil.which("nvidia-smi"))
        )


def check(flags: list[str], load_seconds: float) -> Iterator[Finding | str]:
    folder, given = Path(tempfile.mkdtemp(prefix="baton-check-")), parse(["up", *flags])

    def verdict(text: str, problems: list[str]) -> Finding:
        return Finding(
            "\n      ".join([text, *problems]), f"report it, with the logs in {folder}" if problems else None
        )

    try:
        with baton_up(folder, *flags, *workers_for(given)) as cluster:
            block, is_pair = max(128, *(each["block_size"] for each in cluster.workers().values())), given.context != 0
            first = answers.handed_off(cluster, block)
            found = {"handed off" if is_pair else "from one worker": first}
            if is_pair:
                yield verdict(f"{len(first)} requests were handed off", not_handed_off(first))
                transfers = cluster.http.post("/admin/check_transfers").raise_for_status().json()["transfers"]
                yield from map(transfer_finding, transfers)
            if load_seconds:
                yield goodput(cluster, folder, load_seconds)
            yield from (f"      {each['id']} has the costs {each['cost']}" for each in cluster.workers().values())
            for name, fault in (("killed", answers.killed), ("drained", answers.drained)) if is_pair else ():
                moved = found[f"moved from a {name} worker"] = fault(cluster, answers.long_requests(block, 100))
                yield verdict(f"{len(moved)} streams outlived a {name} worker", not_moved(moved))
        # Afterwards, since it needs the same memory.
        with vllm_serve(folder, given.model, *without_speculation(given.vllm_args)) as vllm:
            is_exact = flag_value(flags, "--dtype") in ("float32", "float")
            judge = Judge(vllm, is_exact=is_exact)
            for name, each in found.items():
                what = "tokens and logprobs" if is_exact else "logprobs, within rounding,"
                yield verdict(f"{len(each)} answers {name} have the {what} of vllm serve", judge.wrong(each))
    except (Exception, pytest.fail.Exception) as error:
        yield verdict("the check could not go on", f"{type(error).__name__}: {error}".splitlines())
        if visible_gpus() and given.context != 0:
            yield "      If the model does not fit twice, --context=0 checks a single worker"


def without_speculation(flags: list[str]) -> list[str]:
    """Baton gives a seeded request no drafts, and so the tokens of a server that has none."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--speculative-config", "--speculative_config", "-sc")
    return parser.parse_known_args(flags)[1]


def goodput(cluster: Cluster, folder: Path, seconds: float) -> Finding | str:
    cost = CostModel(**cluster.workers()[min(cluster.workers())]["cost"])
    rate = round(_PREFILL_LOAD / (cost.step + cost.prefill_seconds(_MEAN_PROMPT_TOKENS)), 2)
    flags = f"--rates={rate}", f"--requests={max(3, round(rate * seconds))}", f"--output={folder / 'bench.json'}"
    try:
        return run("baton", "bench", "--url", cluster.url, *flags, timeout=1800).partition("Wrote ")[0].rstrip()
    except ProgramFailed as error:
        return Finding(f"the goodput run failed: {error}", "give a model with a window of 2,048 tokens or more")


if __name__ == "__main__":
    sys.exit(main())
