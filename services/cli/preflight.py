"""Finds the mistakes in a cluster's flags before any weights are downloaded."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec

from baton.cli.download import fetch_model
from baton.cli.layout import Layout
from baton.cli.worker_spec import WorkerSpec
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.forking import fork_environment, forked_command
from baton.common.processes import dies_with_parent, kill_group

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 600


def fetch_once_checked(layout: Layout, workers: Sequence[WorkerSpec]) -> None:
    """Checks the flags, then downloads. If nothing is missing it skips the check, which would save no time."""
    missing = {worker.model.name: worker for worker in workers if not worker.checkpoint.is_downloaded}
    if missing:
        asyncio.run(check_with_vllm(layout, workers))
    for name, worker in missing.items():
        fetch_model(name, *worker.model.hub_options)
        worker.checkpoint.is_downloaded = True


async def check_with_vllm(layout: Layout, workers: Sequence[WorkerSpec]) -> None:
    """Uses two processes, since a router and an engine import vLLM for different devices."""
    logger.info("Checking the flags with vLLM")
    distinct = {(worker.model.name, worker.role): layout.workers.services[worker] for worker in workers}.values()
    services = msgspec.json.encode([(each.command[3:], each.environment) for each in (layout.routers[0], *distinct)])
    for_engines = fork_environment(layout.routers[0].environment[variable_name("log_level")])
    environments = {"engines": for_engines, "router": for_engines | {"VLLM_TARGET_DEVICE": "cpu"}}
    checks = [asyncio.create_task(_check(part, services, each)) for part, each in environments.items()]
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            await asyncio.gather(*checks)
    except TimeoutError:
        raise StartError(f"vLLM did not finish checking the flags in {_CHECK_SECONDS} s") from None
    finally:
        for check in checks:
            check.cancel()
        await asyncio.gather(*checks, return_exceptions=True)


async def _check(part: str, services: bytes, environment: dict[str, str]) -> None:
    process = await asyncio.create_subprocess_exec(
        *forked_command("baton.cli.flag_check", part),
        env=environment,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
        preexec_fn=dies_with_parent(),
    )
    try:
        _, log = await process.communicate(services)
    finally:
        await kill_group(process)
    if process.returncode:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("baton ")
        raise StartError(
            last_line if process.returncode > 0 else f"checking the flags ended by signal {-process.returncode}"
        )
