"""`baton up`: a whole cluster on this machine."""

import argparse
import asyncio
import contextlib
import json
import logging
import shlex
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop
from rich.console import Console

from baton.cli.devices import ROLES
from baton.cli.download import fetch_model
from baton.cli.flags import add_settings, number, start_logging, worker_flags
from baton.cli.layout import Layout, lay_out, vllm_option
from baton.cli.machine import installed_vllm
from baton.cli.supervisor import Supervisor
from baton.common.errors import StartError
from baton.common.settings import RouterSettings, WorkerSettings

logger = logging.getLogger(__name__)

_CHOSEN_HERE = (
    "id",
    "workers",
    "min_workers",
    "http_port",
    "kv_port",
    "cpus",
    "advertise_host",
    "metrics_port",
    "load_locks",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for role in ROLES:
        parser.add_argument(
            f"--{role}", type=number(int, 0, 256), help=f"{role} workers (default: 1, or enough to use every GPU)"
        )
        parser.add_argument(
            f"--{role}-args",
            type=worker_flags,
            default=[],
            metavar='"FLAGS"',
            help=f"flags for the {role} workers alone",
        )
    parser.add_argument(
        "--routers", type=number(int, 1, 64), default=1, help="routers, on consecutive ports (default: 1)"
    )
    parser.add_argument(
        "--grpc-port", type=number(int, 1, 65535), help="first router's gRPC port (default: a free one)"
    )
    add_settings(parser, RouterSettings, _CHOSEN_HERE)
    add_settings(parser, WorkerSettings, _CHOSEN_HERE)


def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    start_logging("up", args)
    if not installed_vllm():
        raise StartError("vLLM is not installed: install Baton with its `cpu` or `cuda` extra")
    hub_options = [vllm_option(args.vllm_args, flag) for flag in ("--revision", "--hf-token", "--download-dir")]
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        layout = lay_out(args, Path(folder), lambda: fetch_model(args.model, *hub_options))
        uvloop.run(_run_cluster(args, layout, began))
    return 0


async def _run_cluster(args: argparse.Namespace, layout: Layout, began: float) -> None:
    supervisor = Supervisor(args.drain_seconds)
    for service in layout.services:
        supervisor.add(service)
    greeting = asyncio.create_task(_greet_when_ready(args, layout, began))
    supervisor.has_started = greeting.done
    try:
        await supervisor.run()
    finally:
        greeting.cancel()


async def _greet_when_ready(args: argparse.Namespace, layout: Layout, began: float) -> None:
    console = Console(stderr=True)
    logger.info("Loading %s on %s", args.model, layout.summary)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
        with console.status("Starting") as status:
            for url in layout.urls:
                while reason := await _why_not_ready(session, url):
                    status.update(f"{reason.capitalize()} ({time.monotonic() - began:.0f} s)")
                    await asyncio.sleep(0.25)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $YOUR_API_KEY"' if args.api_key else ""
    print(
        f"\nBaton is ready in {time.monotonic() - began:.0f} s at {', '.join(layout.urls)} "
        f"(gRPC at {', '.join(layout.grpc_addresses)}). Try:\n\n"
        f"  curl {layout.urls[0]}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(body)}\n",
        flush=True,
    )


async def _why_not_ready(session: aiohttp.ClientSession, url: str) -> str | None:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        # Our own child, whose certificate need not name this address.
        async with session.get(f"{url}/health", ssl=False) as response:
            reason: str | None = (await response.json()).get("reason")
            return reason
    return "starting the router"
