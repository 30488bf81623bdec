"""`baton context` and `baton generation`."""

import argparse
import contextlib
import logging
from collections.abc import Callable

import uvloop

from baton.cli.flags import add_settings, read_settings, start_logging
from baton.common.forking import ForkServer, fork_environment, join_fork_servers
from baton.common.network import reachable_host
from baton.common.settings import Role, WorkerSettings
from baton.common.tasks import on_stop_signal
from baton.context.service import ContextService
from baton.generation.service import GenerationService
from baton.worker.engine import Engine
from baton.worker.engine_process import EngineProcess
from baton.worker.host import EngineFailed
from baton.worker.server import Worker

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, WorkerSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(WorkerSettings, args)
    start_logging(settings.id or args.command, args)
    host = reachable_host(settings.host, settings.advertise_host)
    join_fork_servers()
    with contextlib.closing(ForkServer(fork_environment(settings.log_level))) as fork_server:
        return run_worker(args.command, settings, lambda: EngineProcess(settings, host, fork_server))


def run_worker(role: Role, settings: WorkerSettings, new_engine: Callable[[], Engine]) -> int:
    async def serve() -> None:
        worker = Worker(role, settings, new_engine)
        on_stop_signal(worker.host.drain)
        # A role is only a preference, so every worker offers both services.
        await worker.serve([ContextService(worker), GenerationService(worker)])

    try:
        uvloop.run(serve())
    except EngineFailed as error:
        logger.error("Exiting, as %s", error)
        return 1
    return 0
