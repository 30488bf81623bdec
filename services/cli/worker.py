"""`baton context` and `baton generation`."""

import argparse
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from baton.cli import machine
from baton.cli.flags import add_settings, read_settings, start_logging
from baton.cli.group import LocalRanks
from baton.common.forking import ForkServer, fork_environment, join_fork_servers
from baton.common.network import reachable_host
from baton.common.nodes import NodeLayout, require_reachable
from baton.common.processes import parse_cpus
from baton.common.ranks import local_ranks
from baton.common.settings import Role, WorkerSettings
from baton.common.tasks import on_stop_signal
from baton.common.versions import versions
from baton.context.service import ContextService
from baton.generation.service import GenerationService
from baton.worker.engine import Engine
from baton.worker.engine_process import EngineProcess
from baton.worker.host import EngineFailed
from baton.worker.nodes.first import first_node
from baton.worker.nodes.headless import HeadlessNode
from baton.worker.server import Service, Worker

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, WorkerSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(WorkerSettings, args)
    start_logging(settings.id or args.command, args)
    host = reachable_host(settings.host, settings.advertise_host)
    layout = NodeLayout.of(settings.vllm_args)
    require_reachable(layout, host)
    join_fork_servers()
    with contextlib.closing(ForkServer(fork_environment(settings.log_level))) as fork_server:
        if layout.workers > 1:
            ranks = local_ranks(args.command, settings, host, _cores_to_divide(settings))
            return _run(
                _serve_node(LocalRanks(args.command, ranks, lambda rank: EngineProcess(rank, host, fork_server)))
            )
        if not layout.splits_a_worker:
            return run_worker(args.command, settings, lambda: EngineProcess(settings, host, fork_server))

        def new_engine(master_addr: str) -> Engine:
            flags = (*settings.vllm_args, f"--master-addr={master_addr}")
            return EngineProcess(dataclasses.replace(settings, vllm_args=flags), host, fork_server)

        fork_server.ensure_running()  # it imports vLLM while the nodes wait for each other
        if layout.is_headless:
            return _run(_serve_node(HeadlessNode(settings, layout, new_engine)))
        return _run(_serve(*first_node(args.command, settings, layout, new_engine)))


def run_worker(role: Role, settings: WorkerSettings, new_engine: Callable[[], Engine]) -> int:
    return _run(_serve(Worker(role, settings, new_engine)))


def _cores_to_divide(settings: WorkerSettings) -> list[str]:
    if settings.cpus:
        return list(map(str, sorted(parse_cpus(settings.cpus))))
    return machine.usable_cores() if versions().is_for_cpus else []


async def _serve(worker: Worker, *further: Service) -> None:
    on_stop_signal(worker.host.drain)
    # A role is only a preference, so every worker offers both services.
    await worker.serve([ContextService(worker), GenerationService(worker), *further])


async def _serve_node(node: HeadlessNode | LocalRanks) -> None:
    on_stop_signal(node.drain)
    await node.serve()


def _run(life: Coroutine[Any, Any, None]) -> int:
    try:
        uvloop.run(life)
    except EngineFailed as error:
        logger.error("Exiting, as %s", error)
        return 1
    return 0
