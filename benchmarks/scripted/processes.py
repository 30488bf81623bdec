"""Services that a benchmark can kill and start again."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from typing import Any, Self

import aiohttp
import psutil

from baton.common.network import free_ports
from baton.common.processes import dies_with_parent
from benchmarks.tools import ROOT
from harness.scripted import FINGERPRINT

LOGS = ROOT / "build" / "benchmark-logs"
_ENVIRONMENT = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_NO_USAGE_STATS": "1", "GRPC_VERBOSITY": "NONE"}


class Service:
    def __init__(self, name: str, arguments: list[object], port: int, cpus: Collection[int] = ()) -> None:
        self.name = name
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", *map(str, arguments)]
        self._cpus = cpus

    def __enter__(self) -> Self:
        LOGS.mkdir(parents=True, exist_ok=True)
        self._log = (LOGS / f"{self.name}.log").open("w")
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._log.close()

    def start(self) -> None:
        self.process = psutil.Popen(
            self._command,
            env=os.environ | _ENVIRONMENT,
            cwd=ROOT,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=dies_with_parent(),
        )
        if self._cpus:
            self.process.cpu_affinity(list(self._cpus))

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait(10)

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 2**20

    async def wait_for(self, path: str, condition: Callable[[Any], object] | None = None) -> None:
        """Until the route answers with 200, and with JSON that meets the condition."""
        async with asyncio.timeout(180), aiohttp.ClientSession() as session:
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.get(self.url + path) as reply:
                        if reply.ok and (condition is None or condition(await reply.json())):
                            return
                await asyncio.sleep(0.1)

    async def wait_for_workers(self, workers: Collection["Service"]) -> None:
        def are_ready(cluster: dict[str, Any]) -> bool:
            ready = {worker["pid"] for worker in cluster["workers"] if worker["state"] == "ready"}
            return ready >= {worker.process.pid for worker in workers}

        await self.wait_for("/admin/cluster", are_ready)


def router(name: str, redis: str, *flags: str, cpus: Collection[int] = ()) -> Service:
    port, grpc_port = free_ports(2)
    own = [f"--id={name}", f"--redis={redis}", f"--port={port}", f"--grpc-port={grpc_port}"]
    return Service(
        name, ["baton.cli", "router", *own, f"--max-model-len={FINGERPRINT.max_model_len}", *flags], port, cpus
    )


def worker(
    name: str, redis: str, step_seconds: float, *flags: str, module: str = "benchmarks.scripted.worker"
) -> Service:
    """The name starts with the role, as in `context-0`."""
    port, http_port, kv_port = free_ports(3)
    own = [f"--id={name}", f"--redis={redis}", f"--port={port}", f"--http-port={http_port}", f"--kv-port={kv_port}"]
    return Service(name, [module, step_seconds, name.partition("-")[0], *own, *flags], http_port)
