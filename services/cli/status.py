"""`baton status`."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.cli.admin import add_router_arguments, call_router
from baton.common.errors import StartError
from baton.common.metrics import KV_SOURCES
from baton.common.sizes import format_share, format_size

_COLOURS = {"ready": "green", "loading": "yellow", "draining": "yellow", "sleeping": "blue", "dead": "red"}
_BAR_WIDTH = 10
_NOTABLE_SHARE = 0.05  # of the computed tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_router_arguments(parser)
    parser.add_argument("--watch", action="store_true", help="refresh every second")
    parser.add_argument(
        "--json", action="store_true", help="print GET /admin/cluster; with --watch, one line each time"
    )


def run(args: argparse.Namespace) -> int:
    cluster = call_router(args, "/admin/cluster")
    if not args.watch:
        print(json.dumps(cluster, indent=2)) if args.json else Console().print(render(cluster))
        return 0
    while args.json:
        print(json.dumps(call_router(args, "/admin/cluster")), flush=True)
        time.sleep(1)
    with Live(render(cluster), auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(render(call_router(args, "/admin/cluster")), refresh=True)
            except StartError as error:
                live.update(Text(str(error), "red"), refresh=True)


def render(cluster: dict[str, Any]) -> RenderableType:
    routers = plain_table("Router", "URL", "Active", "Queued", "Requests/s", "Tokens/s")
    for router in cluster["routers"]:
        rates = f"{router['requests_per_second']:.1f}", f"{router['tokens_per_second']:.0f}"
        routers.add_row(Text(router["id"]), Text(router["url"]), str(router["active"]), str(router["queued"]), *rates)
    models = [model["name"] for model in cluster["models"]]
    title = f"{len(models)} models" if len(models) > 1 else cluster["model"]
    redis = f"Redis {cluster['redis']}", "red" if cluster["redis"] in ("away", "full") else ""
    parts: list[RenderableType] = [Text.assemble(f"{title}, ", redis, style="bold")]
    for model in models if len(models) > 1 else ():
        parts += [Text(f" {model}", "bold"), _workers([each for each in cluster["workers"] if each["model"] == model])]
    parts += [routers] if len(models) > 1 else [_workers(cluster["workers"]), routers]
    parts += _groups(cluster["workers"])
    for model in models:
        if len(versions := [each for each in cluster.get("versions", ()) if each["model"] == model]) > 1:
            parts += _versions(model, versions)
    for router in cluster["routers"]:
        if problem := router.get("keys_problem"):
            parts.append(Text(f" {router['id']} keeps its old keys: {problem}", "red"))
    if (batches := cluster.get("batches")) and (count := batches["open"]):
        lines = f"{batches['unanswered_lines']:,} of {batches['lines']:,} lines to go"
        parts.append(Text(f" {count:,} {'batch' if count == 1 else 'batches'}, with {lines}"))

    sources = sum((Counter(router.get("prompt_tokens")) for router in cluster["routers"]), Counter[str]())
    if total := sources.total():
        shares = ", ".join(f"{sources[name] / total:.0%} {name}" for name in KV_SOURCES)
        parts.append(Text(f" Of {total:,} prompt tokens: {shares}"))
    evicted = sum(router.get("evicted_tokens", 0) for router in cluster["routers"])
    if evicted > _NOTABLE_SHARE * sources["computed"] > 0:
        advice = _how_to_keep_more(cluster["workers"])
        parts.append(Text(f" {evicted:,} tokens of evicted history were computed again. {advice}.", "yellow"))
    recent = sorted((each for router in cluster["routers"] for each in router["recoveries"]), key=lambda x: -x["time"])
    if recent:
        recoveries = plain_table("Recovered", "Request", "From", "Cause")
        for each in recent[:5]:
            ago = f"{max(0, time.time() - each['time']):.0f} s ago"
            recoveries.add_row(ago, each["request"], Text(each["worker"]), each["cause"].replace("_", " "))
        parts.append(recoveries)
    return Group(*parts)


def _groups(workers: list[dict[str, Any]]) -> Iterator[Text]:
    members: dict[str, list[dict[str, Any]]] = {}
    for worker in (each for each in workers if each.get("group")):
        members.setdefault(worker["group"]["id"], []).append(worker)
    for name, ranks in members.items():
        group, serving = ranks[0]["group"], sum(each["state"] in ("ready", "sleeping") for each in ranks)
        kind = {True: "ranks that step together", False: "independent ranks", None: "ranks"}[group["in_lock_step"]]
        line = f" Group {name}: {group['size']} {kind}"
        yield Text(line) if serving == group["size"] else Text(f"{line}, of which {serving} serve", "yellow")


def _versions(model: str, versions: list[dict[str, Any]]) -> list[RenderableType]:
    table = plain_table("", *(each["version"] or "loading" for each in versions))
    rows = {
        "Source": [each["source"] for each in versions],
        "Share": [f"{each['share']:.0%}" for each in versions],
        "Workers": [str(each["workers"]) for each in versions],
        "Requests": [f"{each['requests']:,}" for each in versions],
        "Errors": [f"{each['failed']:,} ({each['failed'] / max(1, each['requests']):.1%})" for each in versions],
        "First token p50, p95": [_quantiles(each["first_token_seconds"]) for each in versions],
        "Later tokens p50, p95": [_quantiles(each["each_token_seconds"]) for each in versions],
    }
    for name, cells in rows.items():
        table.add_row(name, *map(Text, cells))
    for column in table.columns:
        column.overflow = "fold"
    problems = [Text(f" {each['version']}: its {each['problem']}", "red") for each in versions if each["problem"]]
    return [Text(f" Versions of {model}", "bold"), table, *problems]


def _quantiles(seconds: dict[str, float | None]) -> str:
    return ", ".join(f"{1000 * value:,.0f} ms" for value in seconds.values() if value is not None)


def _how_to_keep_more(workers: list[dict[str, Any]]) -> str:
    tiers = {name for worker in workers for name in worker["kv_tiers"]}
    if "disk" in tiers:
        return "A larger --kv-disk-size would keep them"
    return "--kv-disk FOLDER, or a larger --kv-ram, would keep them" if tiers else "--kv-disk FOLDER would keep them"


def _workers(listed: list[dict[str, Any]]) -> Table:
    workers = plain_table("Worker", "State", "Run", "Wait", "Held", "Cache")
    workers.columns[0].no_wrap = True  # it is there to be copied
    for worker in listed:
        state = "refused" if worker["refused"] else "set aside" if worker["set_aside"] else worker["state"]
        if state == "loading" and worker["phase"]:
            state = f"{worker['phase']} ({worker['loading_seconds']:.0f} s)"
        counts = (str(worker[name]) for name in ("running", "waiting", "held_handles"))
        workers.add_row(
            Text(worker["id"]),
            Text(state, "red" if worker["set_aside"] else _COLOURS.get(worker["state"], "red")),
            *counts,
            _cache(worker),
        )
    return workers


def plain_table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _cache(worker: dict[str, Any]) -> Text:
    if not worker["kv_total_bytes"]:
        return Text()
    share = worker["kv_used_bytes"] / worker["kv_total_bytes"]
    filled = min(_BAR_WIDTH, round(share * _BAR_WIDTH + 0.49))
    size = format_share(worker["kv_used_bytes"], worker["kv_total_bytes"])
    if worker["kv_mode"] == "dynamic":
        size = f"dynamic {format_size(worker['kv_committed_bytes'])}"
    for name, tier in worker["kv_tiers"].items():
        size += f", {name} {tier['used_bytes'] / tier['total_bytes']:.0%} of {format_size(tier['total_bytes'])}"
    return Text.assemble(
        ("█" * filled, "red" if share > 0.9 else "green"), ("░" * (_BAR_WIDTH - filled), "dim"), " ", size
    )
