"""`python -m baton.engine.fork_server`: imports vLLM once, and forks for each `fork_proxy` that connects.

Its standard input is the listening socket. Routers and engines patch vLLM in different ways, so each does that after
its fork.
"""

import contextlib
import ctypes
import fcntl
import importlib
import json
import os
import runpy
import secrets
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from setproctitle import setproctitle

from baton.common.fork_proxy import LATE_VARIABLES, SERVER_VARIABLE, is_own_user
from baton.common.processes import long_lived_imports

# What vLLM's own API server imports before it forks an engine, and so keeps clear of CUDA.
_MODULES = ("vllm.v1.engine.core", "vllm.v1.engine.async_llm", "vllm.entrypoints.launchers.api_server.app_state")
_CPU_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.entrypoints.pooling.factories",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
)
_CUDA_ERROR_NOT_INITIALIZED = 3
_LARGEST_REQUEST_BYTES = 1 << 20


class _Request(NamedTuple):
    secret: str  # every container on this network can list the server's address, so knowing that proves nothing
    arguments: list[str]  # a module, and its arguments
    variables: dict[str, str]
    folder: str
    cores: list[int]


def serve(device: Callable[[], object]) -> None:
    """`device` returns the kind of the first visible device. Imports may have cached it, so a fork needs the same."""
    setproctitle("baton.engine.fork_server")
    imported_for = device()
    if _has_started_cuda():
        sys.exit("CUDA does not survive a fork")
    client = _fork_for_each_client(socket.socket(fileno=os.dup(0)))
    request = _take_over(client)
    if device() != imported_for:
        os._exit(1)
    client.send(f"started {os.getpid()}".encode())
    client.detach()  # it stays open, so that the proxy sees this process end even without a server
    sys.argv = request.arguments
    runpy.run_module(request.arguments[0], run_name="__main__", alter_sys=True)


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with the connection to its client."""
    clients: dict[int, socket.socket] = {}
    signals, signalled = socket.socketpair()
    signalled.setblocking(False)
    signal.set_wakeup_fd(signalled.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if signals in select.select([listener, signals], [], [])[0]:
            signals.recv(4096)
            _report_exits(clients)
        elif not is_own_user(client := listener.accept()[0]):
            client.close()
        elif pid := os.fork():
            clients[pid] = client
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            for each in (listener, signals, signalled, *clients.values()):
                each.close()
            return client


def _report_exits(clients: dict[int, socket.socket]) -> None:
    for pid in list(clients):
        has_exited, status = os.waitpid(pid, os.WNOHANG)
        if has_exited:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # any processes that it left behind
            with clients.pop(pid) as client, contextlib.suppress(OSError):
                client.send(f"exited {os.waitstatus_to_exitcode(status)}".encode())


def _take_over(client: socket.socket) -> _Request:
    """Makes this process what its client's child would have been."""
    os.setsid()
    client.send(b"ready")
    message, (*streams, lifeline), _, _ = socket.recv_fds(client, _LARGEST_REQUEST_BYTES, 4)
    request = _Request(**json.loads(message))
    if not secrets.compare_digest(os.fsencode(request.secret), os.fsencode(os.environ[SERVER_VARIABLE])):
        os._exit(1)
    _die_when_closed(lifeline)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for name in filter(LATE_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    os.environ.update(request.variables)
    os.chdir(request.folder)
    if not sys.flags.safe_path:
        sys.path[0] = request.folder
    os.sched_setaffinity(0, request.cores)
    _reseed()
    setproctitle(" ".join(request.arguments).encode(errors="replace").decode())
    return request


def _reseed() -> None:
    """Python reseeds its own generator in a fork, but numpy and torch do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()  # `torch.seed` would touch the GPUs too


def _die_when_closed(pipe: int) -> None:
    """Has Linux itself kill this process's group when the other end closes, so even a frozen or stuck one dies."""
    os.set_inheritable(pipe, False)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        os._exit(1)


def _has_started_cuda() -> bool:
    """Asks the driver, since a library may start it without torch's knowledge."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def main() -> None:
    with long_lived_imports():
        from vllm.platforms import current_platform

        for module in _MODULES + _CPU_MODULES * current_platform.is_cpu():
            importlib.import_module(module)
        if current_platform.is_cpu():
            from baton.engine.platform.patches import register_cpu_kernels_once

            register_cpu_kernels_once()
    serve(lambda: current_platform.is_cpu() or current_platform.get_device_name(0))


if __name__ == "__main__":
    main()
