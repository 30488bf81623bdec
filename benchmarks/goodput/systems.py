"""How each system is started. All get the same model and cores, and run eagerly."""

import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from baton.common.forking import MALLOC_TUNABLES
from baton.common.network import free_ports
from baton.common.settings import DEFAULT_MODEL
from benchmarks.goodput.processes import Server, serving
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import DEFAULT_DTYPE, Setup
from benchmarks.tools import install_tool

VLLM_ROUTER_VERSION = "0.1.17"
API_SERVER = ("vllm.entrypoints.openai.api_server", "--disable-uvicorn-access-log")
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
SHIPPED_CONNECTOR = {"kv_connector": "NixlConnector"}
QUIET_CONNECTOR = {
    "kv_connector": "QuietNixlConnector",
    "kv_connector_module_path": "benchmarks.goodput.quiet_nixl",
    "kv_connector_extra_config": {"num_threads": 0},
}


@dataclass(frozen=True)
class Launcher:
    setup: Setup
    name: str
    settings: Settings
    stack: ExitStack
    servers: list[Server] = field(default_factory=list)

    def start(self, part: str, command: Sequence[str], environment: dict[str, str]) -> Server:
        log = self.setup.logs / f"{self.name}.{self.settings}.{part}.log"
        self.servers.append(self.stack.enter_context(serving(command, environment, log)))
        return self.servers[-1]

    def new_folder(self) -> str:
        """Beside the logs, as the system's temporary folder may be in memory."""
        self.setup.logs.mkdir(parents=True, exist_ok=True)
        return self.stack.enter_context(tempfile.TemporaryDirectory(dir=self.setup.logs))

    def vllm(
        self,
        part: str,
        cores: Sequence[int],
        flags: Sequence[str],
        program: Sequence[str] = API_SERVER,
        **variables: str,
    ) -> Server:
        environment = (
            LOOPBACK
            | variables
            | {
                "GLIBC_TUNABLES": MALLOC_TUNABLES,  # as Baton's engines have
                "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_ports(1)[0]),
            }
        )
        if self.settings.in_process:
            environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(len(cores))}
        command = [sys.executable, "-m", *program, "--host=127.0.0.1", "--enforce-eager"]
        command += [
            f"--model={self.setup.model}",
            f"--dtype={self.setup.dtype}",
            f"--kv-cache-memory-bytes={self.setup.cache_bytes_per_core * len(cores)}",
            "--enable-prompt-tokens-details",
            f"--max-model-len={self.setup.max_model_len}",
        ]
        return self.start(part, [*command, *flags], environment)

    def router(self, workers: Sequence[Server], flags: Sequence[str]) -> Server:
        command = [str(install_tool("vllm-router", VLLM_ROUTER_VERSION)), "--log-level=warning", *flags]
        command += ["--worker-startup-check-interval=1", f"--prometheus-port={free_ports(1)[0]}"]
        if self.settings.policy:
            command.append(f"--policy={self.settings.policy}")
        for worker in workers:
            worker.wait_until_healthy()
        return self.start("router", command, {})


def _single(launcher: Launcher, core_count: int) -> Server:
    return launcher.vllm("server", launcher.setup.cores[:core_count], launcher.settings.scheduler_flags())


def _replicas(launcher: Launcher) -> Server:
    flags = launcher.settings.scheduler_flags()
    replicas = [launcher.vllm(f"replica{core}", [core], flags) for core in launcher.setup.cores]
    return launcher.router(replicas, ["--worker-urls", *(replica.url for replica in replicas)])


def _prefill_decode(launcher: Launcher, connector: dict[str, Any]) -> Server:
    def transfer(role: str) -> str:
        return "--kv-transfer-config=" + json.dumps(connector | {"kv_role": role, "kv_buffer_device": "cpu"})

    first, second = launcher.setup.cores
    prefill = launcher.vllm("prefill", [first], [transfer("kv_producer"), *launcher.settings.scheduler_flags()])
    decode = launcher.vllm("decode", [second], [transfer("kv_consumer")])
    flags = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
    return launcher.router([prefill, decode], flags)


def baton(launcher: Launcher, flags: Sequence[str]) -> Server:
    command = [str(Path(sys.executable).with_name("baton")), *up_arguments(launcher.setup), *flags]
    return launcher.start("up", command, {"BATON_DATA_DIR": launcher.new_folder()})


def _baton_with_disk(launcher: Launcher) -> Server:
    return baton(launcher, [f"--kv-disk={launcher.new_folder()}"])


def up_arguments(setup: Setup) -> list[str]:
    """What a new user types: nothing, unless the comparison is of another model or dtype."""
    model = [] if setup.model == DEFAULT_MODEL else [setup.model]
    return ["up", *model, *([] if setup.dtype == DEFAULT_DTYPE and not model else ["--dtype", setup.dtype])]


Systems = dict[str, Callable[[Launcher], Server]]
SYSTEMS: Systems = {
    "vllm-one-core": partial(_single, core_count=1),
    "vllm": partial(_single, core_count=2),
    "replicas": _replicas,
    "pd-shipped": partial(_prefill_decode, connector=SHIPPED_CONNECTOR),
    "pd-fixed": partial(_prefill_decode, connector=QUIET_CONNECTOR),
    "baton": partial(baton, flags=[]),
    "baton-static": partial(baton, flags=[f"--kv-cache-size={Setup.cache_bytes_per_core}"]),
    "baton-unsplit": partial(baton, flags=["--context=0", "--generation=2"]),
    "baton-own-cores": partial(baton, flags=["--split-prefill=off"]),
    "baton-disk": _baton_with_disk,
    "baton-always": partial(baton, flags=["--disaggregate", "always"]),
}
# A ratio is against the best of these: never against half the cores, or the connector that spins.
PEERS = ("vllm", "replicas", "pd-fixed")


@dataclass(frozen=True)
class System:
    front: Server
    servers: Sequence[Server]

    @property
    def url(self) -> str:
        return self.front.url

    def pause(self) -> None:
        """Even an idle system takes some CPU time from the one that is measured."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self.resume()
        try:
            self.front.wait_until_healthy()
            yield
        finally:
            self.pause()

    def _signal(self, number: signal.Signals) -> None:
        for server in self.servers:
            server.signal_all(number)


@contextmanager
def running(name: str, settings: Settings, setup: Setup, systems: Systems = SYSTEMS) -> Iterator[System]:
    """Yields the system once it is healthy, and stops all its processes afterwards."""
    with ExitStack() as stack:
        launcher = Launcher(setup, name, settings, stack)
        system = System(systems[name](launcher), launcher.servers)
        stack.callback(system.resume)  # a paused process cannot end in order
        system.front.wait_until_healthy()
        yield system
