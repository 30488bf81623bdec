"""The results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from baton.bench.goodput import Targets
from baton.bench.outcome import Outcome
from baton.bench.summary import good_share
from baton.bench.workloads import SHORT_PROMPT_TOKENS
from benchmarks.batch.alone import Finished
from benchmarks.batch.beside import Contest

_BESIDE_HEADERS = (
    "load",
    "system",
    "requests",
    "within target, alone",
    "beside the batch",
    "median first token, alone and beside",
    "all tokens/s",
    "over its batch's alone",
    "over vLLM's",
)
_ALONE_HEADERS = ("batch", "system", "seconds", "tokens/s", "over `vllm run-batch`", "prompt tokens computed")


def beside_report(contest: Contest) -> str:
    targets, peer, rows = contest.targets, contest.figures.get("vllm"), []
    for load in contest.loads:
        for name, figures in contest.figures.items():
            runs, speed = figures.loads[load], fmean(figures.loads[load].tokens_per_second)
            rows.append(
                [
                    f"{load:.0%}, {load * contest.capacity:.2f}/s",
                    name,
                    str(len(runs.beside)),
                    _within_target(runs.alone, targets),
                    _within_target(runs.beside, targets),
                    f"{_first_token(runs.alone)}, {_first_token(runs.beside)}",
                    f"{speed:.0f}",
                    f"{speed / fmean(figures.batch_tokens_per_second):.2f}",
                    f"{speed / fmean(peer.loads[load].tokens_per_second):.2f}" if peer else "",
                ]
            )
    lines = [
        f"The targets are {targets.first_token_limit(SHORT_PROMPT_TOKENS):.2f} s for the first token, "
        f"and {targets.gap_limit(SHORT_PROMPT_TOKENS):.2f} s for every gap."
    ]
    for name, figures in contest.figures.items():
        speeds = ", ".join(f"{each:.0f}" for each in figures.batch_tokens_per_second)
        lines.append(f"On {name}, the batch alone ran at {speeds} tokens a second.")
    return "\n".join([*lines, "", _table(_BESIDE_HEADERS, rows)])


def alone_report(batch: str, systems: Mapping[str, Sequence[Finished]]) -> str:
    speeds = {name: median(each.tokens / each.seconds for each in runs) for name, runs in systems.items()}
    rows = [
        [
            batch,
            name,
            ", ".join(f"{each.seconds:.1f}" for each in runs),
            f"{speeds[name]:.0f}",
            f"{speeds[name] / speeds['vllm']:.2f}" if "vllm" in speeds else "",
            f"{median(each.computed_prompt_tokens for each in runs):,.0f}",
        ]
        for name, runs in systems.items()
    ]
    return _table(_ALONE_HEADERS, rows)


def _within_target(outcomes: Sequence[Outcome], targets: Targets) -> str:
    verdicts = list(map(targets.judge, outcomes))
    kinds = {"slow_first_token": "late", "stalled": "stalled", "failed": "failed or cut off"}
    misses = ", ".join(f"{verdicts.count(verdict)} {kind}" for verdict, kind in kinds.items() if verdict in verdicts)
    return f"{good_share(outcomes, targets):.0%}" + f" ({misses})" * bool(misses)


def _first_token(outcomes: Sequence[Outcome]) -> str:
    return f"{median(each.first_token_seconds or float('inf') for each in outcomes):.2f} s"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headers, ["---"] * len(headers), *rows))
