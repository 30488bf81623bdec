"""Runs vLLM in a child process, so that a busy or stuck engine never stops its worker from answering."""

import asyncio
import contextlib
import os
import socket
import sys

import msgspec
import psutil

from baton.common.engine_channel import HEADER, frame
from baton.common.network import is_loopback
from baton.common.processes import dies_with_parent, kill_group, lines_of, parse_cpus
from baton.common.settings import WorkerSettings
from baton.common.tasks import Tasks
from baton.v1.engine_pb2 import EngineCommand, EngineEvent
from baton.worker.transports import PRINT_READ_PROTOCOLS, Transports

# Weights on huge pages, and activations that are reused instead of being faulted in again at every step.
MALLOC_TUNABLES = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={128 << 20}"
)


class EngineProcess:
    def __init__(self, settings: WorkerSettings, advertise_host: str) -> None:
        self._settings = settings
        self._host = advertise_host
        self._process: asyncio.subprocess.Process | None = None
        self._tasks = Tasks()
        self._transports = Transports()
        self._ranks: list[psutil.Process] = []  # the engine's own processes
        self._compiler_seconds = 0.0

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_connection(sock=ours)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "baton.engine.main", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env=engine_environment(self._settings, self._host),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                preexec_fn=dies_with_parent(),
            )
        assert self._process.stdout
        self._tasks.spawn(self._read_printed(self._process.stdout))
        self._writer.write(frame(msgspec.json.encode(self._settings)))

    def send(self, command: EngineCommand) -> None:
        # The buffer is bounded by the jobs that the worker admits, and by the watchdog.
        if not self._writer.is_closing():
            self._writer.write(frame(command.SerializeToString()))

    async def receive(self) -> EngineEvent | None:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            event = EngineEvent.FromString(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        if event.HasField("info"):
            self._ranks = self._processes()
            self.has_compiled()
        event.stats.kv_transport_within = self._transports.within
        event.stats.kv_transport_between = self._transports.between
        return event

    def has_compiled(self) -> bool:
        """Triton, FlashInfer and DeepGEMM all run their compilers as programs of their own."""
        before, self._compiler_seconds = self._compiler_seconds, 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                own = 0.0 if process in self._ranks else times.user + times.system
                self._compiler_seconds += own + times.children_user + times.children_system
        return self._compiler_seconds > before

    async def stop(self) -> None:
        if self._process:
            process, self._process = self._process, None
            await kill_group(process)
            self._writer.close()
        await self._tasks.close()

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process:
                engine = psutil.Process(self._process.pid)
                return [engine, *engine.children(recursive=True)]
        return []

    async def _read_printed(self, printed: asyncio.StreamReader) -> None:
        async for line in lines_of(printed):
            if not self._transports.take(line.decode(errors="replace")) or "UCX_PROTO_INFO" in os.environ:
                with contextlib.suppress(OSError):
                    os.write(1, line)


def engine_environment(settings: WorkerSettings, host: str) -> dict[str, str]:
    defaults = {
        "GLIBC_TUNABLES": MALLOC_TUNABLES,
        "VLLM_HOST_IP": host,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a CPU engine starts one more process
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_SSM_CONV_STATE_LAYOUT": "DS",  # NIXL needs it for recurrent states, and only CPUs default to it
        **PRINT_READ_PROTOCOLS,
        **vllm_environment(settings.log_level),
    }
    if is_loopback(settings.host):
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
    if ":" in host:
        defaults["UCX_TCP_AF_PRIO"] = "inet6,inet"
    if settings.cpus:
        defaults["OMP_NUM_THREADS"] = str(len(parse_cpus(settings.cpus)))
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(settings.kv_port)}
    return defaults | dict(os.environ) | side_channel


def vllm_environment(log_level: str) -> dict[str, str]:
    """Defaults for every process that imports vLLM. They must be set before the import."""
    # vLLM tokenizes one text at a time, for which the tokenizer's own threads are only a detour.
    defaults = {"VLLM_NO_USAGE_STATS": "1", "TOKENIZERS_PARALLELISM": "false"}
    if log_level != "debug":
        defaults |= {
            "VLLM_LOGGING_LEVEL": "ERROR",
            "NIXL_LOG_LEVEL": "ERROR",
            "UCX_LOG_LEVEL": "error",
            "TRANSFORMERS_VERBOSITY": "error",
            "HF_HUB_VERBOSITY": "error",
            "PYTHONWARNINGS": "ignore",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "TQDM_DISABLE": "1",
        }
    return defaults
