"""`baton request ID`."""

import argparse
import json
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from baton.cli.admin import add_router_arguments, call_router, quoted
from baton.state.records import FINAL_STATES

_COLOURS = {"queued": "yellow", "prefilling": "magenta", "transferring": "cyan", "generating": "green"}
_WIDTH = 36


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", help="the reply's X-Request-Id or `id`, or the X-Request-Id that was sent")
    add_router_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the record")


def run(args: argparse.Namespace) -> int:
    record = call_router(args, f"/v1/requests/{quoted(args.id)}")
    print(json.dumps(record, indent=2)) if args.json else Console().print(render(record))
    return 0


def render(record: dict[str, Any]) -> RenderableType:
    steps = record["timeline"]
    is_over = record["state"] in FINAL_STATES
    total = max(steps[-1]["seconds"], 0 if is_over else time.time() - record["created"], 1e-3)
    timeline = Table.grid(padding=(0, 2))
    for step, end in zip(steps, [*(later["seconds"] for later in steps[1:]), total], strict=True):
        if step["state"] in FINAL_STATES:
            break
        left = min(_WIDTH - 1, int(step["seconds"] / total * _WIDTH))
        bar = Text(" " * left + "█" * max(1, round(end / total * _WIDTH) - left), _COLOURS[step["state"]])
        timeline.add_row(step["state"], Text(step.get("worker", "")), bar, f"{end - step['seconds']:.3f} s")
    counts = ("prompt", "cached", "transferred", "recomputed", "output")
    adapters = "".join(f" + {scale:g} {name}" for name, scale in record.get("adapters", {}).items())
    version = f" (version {record['model_version']})" if record.get("model_version") else ""
    lines = [
        record.get("model") and f"Model: {record['model']}{version}{adapters}, for {record['caller']}",
        "Tokens: " + ", ".join(f"{record[f'{name}_tokens']} {name}" for name in counts),
        _sources(record),
        record["placement"] and f"Placed: {record['placement']} ({record['placement_reason']})",
        len(record.get("prefill_workers", ())) > 1 and f"Prefilled by: {', '.join(record['prefill_workers'])}",
        *(f"At {step['seconds']:.3f} s: {step['note']}" for step in steps if "note" in step),
        record["error"] and f"Error: {record['error']}",
    ]
    title = Text(f"{record['id']} {record['state']}, {total:.3f} s", "bold")
    return Group(title, timeline, *(Text(line) for line in lines if line), *_scores(record.get("scores", [])))


def _sources(record: dict[str, Any]) -> str:
    cached, pulled, restored = (record.get(f"{name}_tokens", 0) for name in ("cached", "pulled", "restored"))
    computed = record["prompt_tokens"] - cached if "first_token_seconds" in record["timings"] else 0
    return f"Prompt's KV: {cached - pulled - restored} local, {pulled} pulled, {restored} restored, {computed} computed"


def _scores(scores: list[dict[str, Any]]) -> list[Table]:
    if not scores:
        return []
    table = Table("Predicted seconds", box=None, pad_edge=False)
    for rank, score in zip(("winner", "runner-up"), scores, strict=False):
        workers = " > ".join(dict.fromkeys((score["prefiller"], score["decoder"])))
        table.add_column(Text(f"{rank}\n{workers}"), justify="right")
    for term in scores[0]["seconds"]:
        table.add_row(term, *(f"{score['seconds'][term]:.3f}" for score in scores))
    table.add_row("score", *(f"{sum(score['seconds'].values()):.3f}" for score in scores), style="bold")
    table.add_row("targets missed", *(str(score["missed_targets"]) for score in scores))
    return [table]
