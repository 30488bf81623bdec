"""Starts the processes that need vLLM as forks of one that has imported it, which saves seconds and shares memory.

`engine/fork_server.py` is that process, and `fork_proxy.py` asks it for a fork.
"""

import contextlib
import errno
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping

import psutil

from baton.common.fork_proxy import SERVER_VARIABLE, TITLE_PREFIX, server_address
from baton.common.processes import dies_with_parent
from baton.common.settings import Limits
from baton.common.versions import versions

# Weights on huge pages, and activations that are reused instead of being faulted in again at every step.
MALLOC_TUNABLES = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={128 << 20}"
)
_SERVER_MODULE = "baton.engine.fork_server"
_DEFAULTS = {
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_VERBOSITY": "NONE",
    "TOKENIZERS_PARALLELISM": "false",  # vLLM tokenizes one text at a time, so more threads only add overhead
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a CPU engine starts one more process
    "VLLM_MAX_STOP_STRINGS": str(Limits.max_stop_strings),
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",  # NIXL needs it for recurrent states, and only CPUs default to it
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # This must not be the first variable: glibc moves it in memory, and setproctitle relies on the first one's address.
    "GLIBC_TUNABLES": MALLOC_TUNABLES,
}
_QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_LOG_LEVEL": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TQDM_DISABLE": "1",
}


def fork_environment(log_level: str, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Adds Baton's defaults for vLLM to `given`. Routers and engines get the same ones, so they can share a server."""
    defaults = _DEFAULTS | ({} if log_level == "debug" else _QUIET)
    if versions().is_for_cpus:
        defaults["VLLM_TARGET_DEVICE"] = "cpu"
    return defaults | dict(given)


def forked_command(module: str, *arguments: str) -> list[str]:
    """The command to use in place of `python -m`. Run it with a `fork_environment`."""
    return [sys.executable, "-m", "baton.common.fork_proxy", module, *arguments]


def forked_process(pid: int) -> psutil.Process:
    """The process that does the work of a `forked_command`, once it has begun."""
    process = psutil.Process(pid)
    name = process.name()
    return psutil.Process(int(name.removeprefix(TITLE_PREFIX))) if name.startswith(TITLE_PREFIX) else process


def join_fork_servers() -> None:
    """Keeps the parent's secret for fork servers, or makes a new one. Child processes inherit it."""
    os.environ[SERVER_VARIABLE] = os.environ.get(SERVER_VARIABLE) or secrets.token_hex(16)


class ForkServer:
    """Owns a fork server, unless another process runs one for this environment. Forks outlive their server."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        """Returns at once, and clients wait for the import. The server dies with the thread that calls this."""
        if self._process and (self._process.poll() or 0) >= 0:
            return  # it runs, or it has found that it cannot fork here
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(server_address(self._environment))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return
                raise
            listener.listen(socket.SOMAXCONN)
            self._process = subprocess.Popen(
                [sys.executable, "-m", _SERVER_MODULE],
                env=self._environment,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # an import that fails here fails again in the client, which reports it
                start_new_session=True,
                preexec_fn=dies_with_parent(),
            )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
