"""`baton up`: a whole cluster on this machine."""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import shlex
import shutil
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from baton.cli.control_server import ControlServer
from baton.cli.data_dir import DataDir, check_data_dir, data_dir_path, open_data_dir
from baton.cli.download import inspect_model
from baton.cli.flags import add_settings, not_blank, number, start_logging
from baton.cli.layout import Layout, lay_out
from baton.cli.models import add_role_arguments, added_model
from baton.cli.plan import describe_plan
from baton.cli.preflight import check_with_vllm, fetch_once_checked
from baton.cli.probes import probe
from baton.cli.releases import FILE_NAME
from baton.cli.room import RoomServer
from baton.cli.supervisor import Supervisor
from baton.common.errors import StartError
from baton.common.forking import ForkServer, fork_environment, join_fork_servers
from baton.common.settings import RouterSettings, WorkerSettings
from baton.common.versions import versions

logger = logging.getLogger(__name__)

_CHOSEN_HERE = (
    "id",
    "workers",
    "workers_file",
    "traffic_file",
    "model_args",
    "rollout",
    "lineage",
    "worker_flags",
    "probe_socket",
    "min_workers",
    "http_port",
    "kv_port",
    "cpus",
    "advertise_host",
    "metrics_port",
    "load_locks",
    "core_table",
    "room_socket",
    "calibration_dir",
)
_EXAMPLES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    "/v1/embeddings": {"input": "Hello!"},
    "/rerank": {"query": "Hello!", "documents": ["Good day.", "Goodbye."]},
    "/pooling": {"input": "Hello!"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_role_arguments(parser)
    parser.add_argument(
        "--add-model",
        type=added_model,
        nargs="+",
        action="extend",
        default=[],
        metavar='"NAME [FLAGS]"',
        help="one more model, with one worker unless its flags say otherwise",
    )
    parser.add_argument(
        "--max-awake-models",
        type=number(int, 1),
        metavar="N",
        help="most models in memory at once; the others sleep until they are needed (default: as many as fit)",
    )
    parser.add_argument(
        "--routers", type=number(int, 1, 64), default=1, help="routers, on consecutive ports (default: 1)"
    )
    parser.add_argument(
        "--grpc-port", type=number(int, 1, 65535), help="first router's gRPC port (default: a free one)"
    )
    parser.add_argument(
        "--data-dir",
        type=not_blank,
        metavar="DIR",
        help="folder for all state (default: baton/CLUSTER-PORT in $XDG_STATE_HOME, or else in ~/.local/state)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check every flag, print the workers, devices and memory, and exit"
    )
    add_settings(parser, RouterSettings, _CHOSEN_HERE)
    add_settings(parser, WorkerSettings, _CHOSEN_HERE)


def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    start_logging("up", args)
    if not versions().vllm:
        raise StartError("vLLM is not installed: install Baton with its `cpu` or `cuda` extra")
    join_fork_servers()
    os.environ.setdefault("VLLM_MAX_STOP_STRINGS", str(args.max_stop_strings))  # vLLM reads it when it is imported
    if args.dry_run:
        with _running_fork_server(args):
            _print_plan(args)
        return 0
    with open_data_dir(data_dir_path(args)) as data:
        data.keep_compile_caches()
        with _running_fork_server(args) as fork_server:  # early, since importing vLLM is the slowest part of a start
            layout = lay_out(args, data, inspect_model)
            fetch_once_checked(layout, list(layout.workers.services))
            asyncio.run(_run_cluster(args, layout, data, fork_server, began))  # uvloop lacks abstract sockets
    return 0


def _running_fork_server(args: argparse.Namespace) -> contextlib.AbstractContextManager[ForkServer]:
    fork_server = ForkServer(fork_environment(args.log_level))
    fork_server.ensure_running()
    return contextlib.closing(fork_server)


def _print_plan(args: argparse.Namespace) -> None:
    check_data_dir(path := data_dir_path(args))
    with tempfile.TemporaryDirectory(prefix="baton-") as scratch, open_data_dir(Path(scratch)) as data:
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(path / FILE_NAME, scratch)
        layout = lay_out(args, data, inspect_model)
        asyncio.run(check_with_vllm(layout, list(layout.workers.services)))
        print(describe_plan(args, layout, path))


async def _run_cluster(
    args: argparse.Namespace, layout: Layout, data: DataDir, fork_server: ForkServer, began: float
) -> None:
    layout.workers.write_addresses()
    models, summary = ", ".join(model.name for model in layout.workers.models.values()), layout.workers.summary()
    logger.info("Loading %s on %s. State is kept in %s", models, summary, data.path)
    if layout.workers.takes_turns:
        logger.info("The models do not all fit at once, so they take turns")
    supervisor = Supervisor(args.drain_seconds, [data.children_lock], before_each_start=fork_server.ensure_running)
    control = ControlServer(layout, supervisor)
    async with control.listening(), RoomServer(layout.workers, args.queue_seconds).listening():
        for service in layout.services:
            supervisor.add(service)
        announcing = asyncio.create_task(_announce_when_ready(args, layout, began))
        announcing.add_done_callback(lambda task: None if task.cancelled() else control.on_started())
        supervisor.has_started = announcing.done
        try:
            await supervisor.run()
        finally:
            announcing.cancel()


async def _announce_when_ready(args: argparse.Namespace, layout: Layout, began: float) -> None:
    with Console(stderr=True).status("Starting") as status:
        for probes in layout.probe_sockets:
            while reason := (health := await probe(probes)).get("reason"):
                status.update(Text(f"{reason.capitalize()} ({time.monotonic() - began:.0f} s)"))
                await asyncio.sleep(0.1)
    path = next(path for path in _EXAMPLES if path in health["paths"])
    options = ' -H "Authorization: Bearer $YOUR_API_KEY"' if args.api_key or args.keys else ""
    options += f" --unix-socket {shlex.quote(args.uds)}" if args.uds else ""
    print(
        f"\nBaton is ready in {time.monotonic() - began:.0f} s at {', '.join(layout.urls)} "
        f"(gRPC at {', '.join(layout.grpc_addresses)}). Try:\n\n"
        f"  curl {layout.urls[0]}{path} -H 'Content-Type: application/json'{options} "
        f"-d {shlex.quote(json.dumps(_EXAMPLES[path]))}\n",
        flush=True,
    )
