"""`baton usage`."""

import argparse
import csv
import json
import re
import sys
from typing import Any
from urllib.parse import urlencode

from rich.console import Console
from rich.text import Text

from baton.cli.admin import Refused, add_router_arguments, call_router
from baton.cli.status import plain_table

_NAME_HEADINGS = {"day": "Day", "team": "Team", "model": "Model", "model_version": "Version", "service_tier": "Tier"}
_COUNT_HEADINGS = {
    "requests": "Requests",
    "input_tokens": "Input",
    "cached_tokens": "Cached",
    "output_tokens": "Output",
}
_UNLIMITED_WIDTH = 10_000  # to fit a terminal, rich would cut names and numbers short
# What a spreadsheet would not keep as it is. A name that has the apostrophe gets one too, so that it can be undone.
_NOT_TEXT = re.compile(
    r"""\s*(
        [=+\-@#'\uff1d\uff0b\uff0d\uff20].*  # a formula or an error value
      | [\s.,($€£¥]* \d [\d\s.,:/%$€£¥)+-]* (e[+-]?\d+ | [ap]m)?  # a number, a date or a time
      | (\d+[ /-]?)? (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* [\d\s,/-]* (?<=\d)  # a date
      | \d+[ /-]? (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*
      | true | false
    )\s*""",
    re.IGNORECASE | re.VERBOSE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--start", metavar="YYYY-MM-DD", help="the first day, in UTC (default: the last 30 days up to --end)")
    add("--end", metavar="YYYY-MM-DD", help="the last day (default: today)")
    add("--team", help="show only this team")
    add("--model", help="show only this model")
    add("--group-by", metavar="NAME", nargs="+", help=f"sum over all but these, of {', '.join(_NAME_HEADINGS)}")
    add_router_arguments(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print CSV")
    forms.add_argument("--json", action="store_true", help="print the router's reply")


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in ("start", "end", "team", "model")}
    given["group_by"] = args.group_by and ",".join(args.group_by)
    query = urlencode({name: value for name, value in given.items() if value is not None}, errors="replace")
    try:
        usage = call_router(args, f"/admin/usage?{query}")
    except Refused as refusal:
        if refusal.status != 403:
            raise
        usage = call_router(args, f"/v1/usage?{query}")
        print("baton: this is not an admin key, so only its own usage is shown", file=sys.stderr)
    if args.json:
        print(json.dumps(usage, indent=2))
    elif args.csv:
        _write_csv(usage)
    elif usage["data"]:
        _print_table(usage)
    else:
        print(f"There is no usage from {usage['start']} to {usage['end']}.")
    return 0


def _print_table(usage: dict[str, Any]) -> None:
    names, rows = usage["group_by"], usage["data"]
    table = plain_table(*(_NAME_HEADINGS[name] for name in names))
    for count, heading in _COUNT_HEADINGS.items():
        table.add_column(heading, f"{sum(row[count] for row in rows):,}", justify="right")
    table.columns[0].footer, table.show_footer = "Total", len(rows) > 1
    for row in rows:
        table.add_row(*(Text(_printable(row[name])) for name in names), *(f"{row[each]:,}" for each in _COUNT_HEADINGS))
    Console(width=_UNLIMITED_WIDTH).print(table)


def _write_csv(usage: dict[str, Any]) -> None:
    names = usage["group_by"]
    print(*names, *_COUNT_HEADINGS, sep=",")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in usage["data"]:
        cells = [row[name] if name == "day" else _spreadsheet_text(row[name]) for name in names]
        writer.writerow([*cells, *(row[count] for count in _COUNT_HEADINGS)])


def _printable(name: str) -> str:
    """Spells out the characters that a terminal would obey or hide."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in name)


def _spreadsheet_text(name: str) -> str:
    text = _printable(name)
    return f"'{text}" if _NOT_TEXT.fullmatch(text) else text
