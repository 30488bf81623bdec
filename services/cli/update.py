"""`baton update`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable

import msgspec

from baton.cli.admin import add_router_arguments, open_router, quoted
from baton.cli.control import own_cluster, split_url
from baton.cli.flags import not_blank, number
from baton.common.errors import StartError
from baton.common.updates import UpdateEvent, UpdateRequest

_QUIET_SECONDS = 2 * 3600  # a download, or a worker's longest start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # SOURCE is not declared, since argparse would take the value of one of vLLM's flags for it.
    parser.usage = "%(prog)s NAME [SOURCE] [FLAGS]"
    parser.epilog = (
        "SOURCE is the Hugging Face name or folder of the new weights (default: the present one). "
        "Other flags go to vLLM, and are added to those that the model has now."
    )
    parser.add_argument("name", type=not_blank, metavar="NAME", help="the name under which the model is served")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--canary",
        type=number(lambda text: float(text.removesuffix("%")), 0, 100),
        metavar="PERCENT",
        help="keep both versions, and give the new one this share of the conversations",
    )
    for action, text in (
        ("promote", "end a canary, and keep the new version"),
        ("undo", "end a canary and keep the old version, or else go back to the version before the last update"),
    ):
        choice.add_argument(f"--{action}", dest="action", action="store_const", const=action, help=text)
    add_router_arguments(parser)


def run(args: argparse.Namespace) -> int:
    request = request_of(args)
    is_committed = False
    try:
        with contextlib.ExitStack() as stack:
            for line in _send(args, request, stack):
                event = msgspec.json.decode(line, type=UpdateEvent)
                if event.status == "failed":
                    raise StartError(event.message)
                is_committed |= event.status == "committed"
                print(event.message, flush=True)
    except KeyboardInterrupt:
        if not is_committed:
            print(f"\nCancelled. {args.name} stays as it was.", file=sys.stderr)
            raise
    except (OSError, msgspec.DecodeError):
        pass
    if not is_committed:
        raise StartError("the connection closed before the update had ended; `baton status` shows what is served")
    return 0


def request_of(args: argparse.Namespace) -> UpdateRequest:
    source, flags = None, args.vllm_args
    if flags and not flags[0].startswith("-"):
        source, flags = flags[0].strip(), flags[1:]
        if not source:
            raise StartError("SOURCE must not be empty")
        if os.path.isdir(folder := os.path.expanduser(source)):
            source = os.path.abspath(folder)  # `baton up` may run in another folder
    return UpdateRequest(args.name, args.action or "update", source, flags, args.canary)


def _send(args: argparse.Namespace, request: UpdateRequest, stack: contextlib.ExitStack) -> Iterable[bytes]:
    """The user's own `baton up` needs no key. Any other is reached through its router."""
    try:
        _, lines = stack.enter_context(own_cluster(split_url(args.url), _QUIET_SECONDS))
    except (OSError, ValueError):
        path = f"/admin/models/{quoted(request.name)}/update"
        reply: Iterable[bytes] = stack.enter_context(
            open_router(args, path, "POST", _QUIET_SECONDS, msgspec.json.encode(request))
        )
        return reply
    lines.write(msgspec.json.encode(request) + b"\n")
    lines.flush()
    return lines
