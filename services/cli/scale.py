"""`baton scale`."""

import argparse
import contextlib

import msgspec

from baton.cli.admin import add_url_argument
from baton.cli.control import ScaleReply, ScaleRequest, own_cluster, split_url
from baton.cli.models import add_count_arguments
from baton.common.errors import StartError
from baton.common.settings import ROLES

_REPLY_SECONDS = 2 * 3600  # a download, and a worker's longest start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="the model to scale, as it was given to `baton up` (default: the first)"
    )
    add_count_arguments(parser, "as many as now")
    parser.add_argument("--add-model", metavar='"NAME [FLAGS]"', help="one more model, as for `baton up`")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    counts = {role: getattr(args, role) for role in ROLES if getattr(args, role) is not None}
    if bool(counts) == bool(args.add_model) or (args.add_model and args.model):
        raise StartError("give --context or --generation, or else --add-model alone")
    with contextlib.ExitStack() as stack:
        try:
            _, lines = stack.enter_context(own_cluster(split_url(args.url), _REPLY_SECONDS))
        except (OSError, ValueError):
            raise StartError(f"no `baton up` of this user runs at {args.url}. Start one, or give --url") from None
        try:
            lines.write(msgspec.json.encode(ScaleRequest(args.model, counts, args.add_model)) + b"\n")
            lines.flush()
            reply = msgspec.json.decode(lines.readline(), type=ScaleReply)
        except (OSError, msgspec.DecodeError):
            raise StartError("`baton up` did not answer; its log has the cause") from None
    if reply.error:
        raise StartError(reply.error)
    print(f"The workers are now: {', '.join(reply.workers)}")
    return 0
