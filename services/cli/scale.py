"""`baton scale`."""

import argparse
import contextlib
import os

import msgspec

from baton.cli.control import Answer, Order, own_cluster, split_url
from baton.cli.devices import ROLES
from baton.cli.models import add_count_arguments
from baton.common.errors import StartError

_ANSWER_SECONDS = 2 * 3600  # a download, and a worker's longest start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="as it was given to `baton up` (default: the first)")
    add_count_arguments(parser, "as many as now")
    parser.add_argument("--add-model", metavar='"NAME [FLAGS]"', help="one more model, as for `baton up`")
    url = os.environ.get("BATON_URL", "http://127.0.0.1:8000")
    parser.add_argument("--url", default=url, help="a router (default: BATON_URL, else http://127.0.0.1:8000)")


def run(args: argparse.Namespace) -> int:
    counts = {role: getattr(args, role) for role in ROLES if getattr(args, role) is not None}
    if bool(counts) == bool(args.add_model) or (args.add_model and args.model):
        raise StartError("give --context or --generation, or else --add-model alone")
    with contextlib.ExitStack() as stack:
        try:
            _, lines = stack.enter_context(own_cluster(split_url(args.url), _ANSWER_SECONDS))
        except (OSError, ValueError):
            raise StartError(f"no `baton up` of this user runs at {args.url}. Start one, or give --url") from None
        try:
            lines.write(msgspec.json.encode(Order(args.model, counts, args.add_model)) + b"\n")
            lines.flush()
            answer = msgspec.json.decode(lines.readline(), type=Answer)
        except (OSError, msgspec.DecodeError):
            raise StartError("`baton up` did not answer; its log has the cause") from None
    if answer.error:
        raise StartError(answer.error)
    print(f"The workers are now: {', '.join(answer.workers)}")
    return 0
