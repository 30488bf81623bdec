"""Entry point of `baton`. It imports only the command that was asked for."""

import argparse
import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from baton.cli.config_file import with_config_file
from baton.cli.flags import join_role_flags
from baton.cli.vllm_flags import check_flags
from baton.common.environment import flags_from_environment
from baton.common.errors import StartError, one_line
from baton.common.versions import versions

# Name, module and summary.
COMMANDS = {
    "up": ("up", "run a whole cluster on this machine"),
    "router": ("router", "run one router"),
    "context": ("worker", "run one context (prefill) worker"),
    "generation": ("worker", "run one generation (decode) worker"),
    "status": ("status", "show workers, caches, queues and recoveries"),
    "request": ("request", "show one request's record and timeline"),
    "requests": ("requests", "list recent, slowest or failed requests"),
    "usage": ("usage", "show the requests and tokens that each team has used"),
    "batch": ("batch", "run a file of requests in the cluster's idle time"),
    "drain": ("drain", "move a worker's streams away and stop it"),
    "scale": ("scale", "add workers or models to a running `baton up`, or take them away"),
    "update": ("update", "replace a model's weights or flags while it serves"),
    "doctor": ("doctor", "check the install, Redis and KV transfer"),
    "bench": ("bench", "measure latency and goodput of any OpenAI-compatible server"),
    "simulate": ("simulate", "replay a trace on a virtual fleet, to size a deployment"),
}
_SERVING = ("up", "router", "context", "generation")
_EPILOG = "Every flag is also a BATON_* variable. Other flags go to vLLM, under their own names."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="baton", description="Serve a language model with prefill and decode on separate workers.")
    version = f"baton {versions().baton}, vLLM {versions().vllm or 'not installed'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(argv[:1]).command
    module, serving = importlib.import_module(f"baton.cli.{COMMANDS[name][0]}"), name in _SERVING
    parser = _Parser(f"baton {name}", description=COMMANDS[name][1], epilog=_EPILOG * serving, allow_abbrev=False)
    module.add_arguments(parser)
    parser.set_defaults(command=name, run=module.run)
    if name == "update":
        args, args_for_vllm = parser.parse_known_args(argv[1:])
        return argparse.Namespace(**vars(args), vllm_args=args_for_vllm)
    if not serving:
        return parser.parse_args(argv[1:])
    rest = list(argv[1:])
    if rest and not rest[0].startswith("-"):
        rest.insert(0, "--model")  # as in `vllm serve MODEL`
    parser.add_argument("--config", metavar="FILE", help="YAML file of flags, as for `vllm serve`")
    rest = _spelled_as_ours(with_config_file(join_role_flags(rest), from_environment=True), parser)
    variables = flags_from_environment(parser, skip=["--config"])
    args, vllm_args = parser.parse_known_args([*variables, *rest])
    if getattr(args, "model_args", None):  # Baton's own flags among them are the router's too
        shared = _spelled_as_ours(with_config_file(_split(args.model_args)), parser)
        args = parser.parse_known_args([*variables, *shared, *rest])[0]
        args.model_args = shlex.join(parser.parse_known_args(shared)[1])
    check_flags(vllm_args, parser._option_string_actions)
    args.vllm_args = vllm_args
    if hasattr(args, "api_key") and not args.api_key and os.environ.get("VLLM_API_KEY"):
        args.api_key = [os.environ["VLLM_API_KEY"]]
    return args


def _spelled_as_ours(arguments: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """vLLM also takes --api_key. Passed on under that spelling, it would leave the router without a key."""
    spelled = list(arguments)
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") in parser._option_string_actions:
            spelled[index] = flag.replace("_", "-") + equals + value
    return spelled


def _split(model_args: str) -> list[str]:
    try:
        return shlex.split(model_args)
    except ValueError as error:
        raise StartError(f"--model-args: {str(error).lower()}") from None


def main() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        args = parse(sys.argv[1:] or ["--help"])
        return int(args.run(args))
    except StartError as error:
        print(f"baton: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
