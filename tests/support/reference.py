"""A plain `vllm serve`, whose answers Baton's must equal."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from baton.cli.machine import visible_gpus
from baton.common.forking import fork_environment, forked_command
from baton.common.network import free_ports
from harness.cluster import START_SECONDS, Api
from harness.programs import ENVIRONMENT, ROOT, serving

_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def vllm_serve(folder: Path, model: object, *flags: str, env: dict = ENVIRONMENT) -> Iterator[Api]:
    if visible_gpus():
        command, env = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"], env | {"VLLM_NO_USAGE_STATS": "1"}
    else:
        command = forked_command("tests.support.vllm_on_cpus", "--enforce-eager", f"--kv-cache-memory-bytes={1 << 30}")
        env = fork_environment("info", env)
    (port,) = free_ports(1)
    command += [f"--model={model}", *flags, "--host=127.0.0.1", f"--port={port}"]
    with serving(folder / "vllm.log", *command, env=env | _ON_LOOPBACK, cwd=ROOT) as server:
        api = Api(f"http://127.0.0.1:{port}")
        server.wait_until(api.is_healthy, "vLLM is ready", START_SECONDS)
        yield api
