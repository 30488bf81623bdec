"""`baton drain WORKER`."""

import argparse

from baton.cli.admin import add_router_arguments, call_router, quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("worker", help="the worker's id, as `baton status` shows it")
    add_router_arguments(parser)


def run(args: argparse.Namespace) -> int:
    call_router(args, f"/admin/workers/{quoted(args.worker)}/drain", "POST")
    print(
        f"{args.worker} is draining. It exits once its streams have moved; `baton up` or Kubernetes then restarts it."
    )
    return 0
