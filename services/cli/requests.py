"""`baton requests`."""

import argparse
import json
import time
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.cli.admin import add_router_arguments, call_router
from baton.cli.flags import number
from baton.cli.status import plain_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = ("recent", "slowest", "failed")
    parser.add_argument(
        "kind",
        nargs="?",
        choices=kinds,
        default="recent",
        help="which of the last 1,000 requests to list (default: recent)",
    )
    parser.add_argument("--limit", type=number(int, 1), default=20, help="how many to show (default: 20)")
    add_router_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the records")


def run(args: argparse.Namespace) -> int:
    records = call_router(args, f"/admin/requests/{args.kind}")["requests"][: args.limit]
    if args.json:
        print(json.dumps(records, indent=2))
    else:
        Console().print(render(records) if records else f"There are no {args.kind} requests.")
    return 0


def render(records: list[dict[str, Any]]) -> Table:
    table = plain_table("Request", "Began", "Took", "First", "In", "Out", "Outcome")
    table.columns[0].no_wrap = True  # it is there to be copied
    for record in records:
        seconds = (record["timings"].get(name) for name in ("total_seconds", "first_token_seconds"))
        table.add_row(
            record["id"],
            time.strftime("%H:%M:%S", time.localtime(record["created"])),
            *("" if each is None else f"{each:.2f} s" for each in seconds),
            str(record["prompt_tokens"]),
            str(record["output_tokens"]),
            Text(record["error"] or record["state"]),
        )
    return table
