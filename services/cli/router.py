"""`baton router`."""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import os
import resource
import shlex
import sys

import uvloop

from baton.cli.flags import add_settings, name_and_flags, read_settings, start_logging, worker_flags
from baton.cli.supervisor import Service, Supervisor
from baton.common.fork_proxy import SERVER_VARIABLE
from baton.common.forking import fork_environment, forked_command
from baton.common.network import listen
from baton.common.processes import long_lived_imports
from baton.common.settings import DEFAULT_MODEL, AwaitedModel, RouterSettings, WorkerSettings
from baton.common.tasks import on_stop_signal
from baton.frontend.interface import ApiLayer, WorkerFlags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, RouterSettings)
    parser.set_defaults(model=None)
    parser.add_argument(
        "--await-model",
        type=_awaited_model,
        nargs="+",
        action="extend",
        default=[],
        metavar='"NAME [FLAGS]"',
        help="a model that may scale to zero workers, with its workers' flags; requests wait until one has started",
    )
    parser.add_argument("--process-index", type=int, help=argparse.SUPPRESS)


def _awaited_model(text: str) -> AwaitedModel:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_settings(parser, WorkerSettings)
    with name_and_flags(text) as (name, flags):
        own, of_vllm = parser.parse_known_args(worker_flags(shlex.join(flags)))
    return AwaitedModel(name, own.rollout or "", tuple(of_vllm))


def run(args: argparse.Namespace) -> int:
    settings = read_settings(RouterSettings, args, model=args.model or DEFAULT_MODEL, is_model_implied=not args.model)
    only_supervises = settings.processes > 1 and args.process_index is None
    if os.environ.get(SERVER_VARIABLE) and not only_supervises:
        os.execve(sys.executable, forked_command("baton.cli", *sys.argv[1:]), import_environment(settings))
    start_logging(settings.id or "router", args, sees_text=True)
    if only_supervises:
        asyncio.run(_run_processes(settings))  # uvloop cannot give a child a umask
        return 0
    with contextlib.suppress(ValueError):  # each stream is a socket, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(_serve(settings, args.process_index or 0))
    return 0


def set_api_environment(settings: RouterSettings) -> None:
    """Call this before vLLM is imported, unless a fork server imported it with `import_environment`."""
    defaults = {
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # or an allowed domain could lead anywhere
        "VLLM_MAX_IMAGE_PIXELS": str(settings.max_image_pixels),
        "VLLM_CONFIGURE_LOGGING": "0",  # its lines may quote a prompt, so they must pass through Baton's handler
        "VLLM_MAX_COMPLETION_PROMPTS": str(settings.max_prompts),
    }
    os.environ.update(defaults | import_environment(settings))


def import_environment(settings: RouterSettings) -> dict[str, str]:
    given = {"VLLM_MAX_STOP_STRINGS": str(settings.max_stop_strings), **os.environ}
    # A router runs no model, and vLLM's CUDA build would look for a GPU. vLLM's image sets this variable.
    return fork_environment(settings.log_level, given) | {"VLLM_TARGET_DEVICE": "cpu"}


def load_api(settings: RouterSettings, model: str, worker_flags: WorkerFlags | None) -> ApiLayer:
    set_api_environment(settings)
    with contextlib.nullcontext() if "baton.frontend.layer" in sys.modules else long_lived_imports():
        from baton.frontend.layer import VllmApiLayer

    return VllmApiLayer(dataclasses.replace(settings, model=model), worker_flags)


async def _serve(settings: RouterSettings, process: int) -> None:
    # Imported late, because `run` may first replace this process with a fork proxy, which needs neither.
    from baton.router.core import Router
    from baton.router.server import serve_router

    stop = asyncio.Event()
    on_stop_signal(stop.set)
    await serve_router(Router(settings, functools.partial(load_api, settings), process), stop, process)


async def _run_processes(settings: RouterSettings) -> None:
    listen(settings.host, settings.port).close()  # they share the port with each other, but with nobody else
    supervisor = Supervisor(settings.drain_seconds)
    for index in range(settings.processes):
        command = [sys.executable, "-m", "baton.cli", *sys.argv[1:], f"--process-index={index}"]
        supervisor.add(Service(f"router process {index}", command))
    await supervisor.run()
