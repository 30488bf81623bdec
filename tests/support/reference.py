"""A plain `vllm serve`, whose answers Baton's must equal."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from baton.cli.machine import visible_gpus
from baton.common.network import free_ports
from harness.cluster import START_SECONDS, Api
from harness.programs import ENVIRONMENT, serving

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ON_CPUS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@contextlib.contextmanager
def vllm_serve(folder: Path, model: object, *flags: str, env: dict = ENVIRONMENT) -> Iterator[Api]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *flags]
    if not visible_gpus():
        command, env = [*command, "--enforce-eager"], env | _ON_CPUS
    with serving(folder / "vllm.log", *command, "--host=127.0.0.1", f"--port={port}", env=env | _QUIET) as server:
        api = Api(f"http://127.0.0.1:{port}")
        server.wait_until(api.is_healthy, "vLLM is ready", START_SECONDS)
        yield api
