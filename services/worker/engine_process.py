"""Runs vLLM in a child process, so that a busy or stuck engine never stops its worker from answering."""

import asyncio
import contextlib
import os
import socket

import msgspec
import psutil

from baton.common.engine_channel import HEADER, frame
from baton.common.forking import ForkServer, fork_environment, forked_command, forked_process
from baton.common.network import interface_of, is_loopback
from baton.common.processes import dies_with_parent, kill_group, lines_of
from baton.common.settings import WorkerSettings
from baton.v1.engine_pb2 import EngineCommand, EngineEvent
from baton.worker.transports import PRINT_READ_PROTOCOLS, Transports

_EXIT_SECONDS = 10


class EngineProcess:
    def __init__(self, settings: WorkerSettings, advertise_host: str, fork_server: ForkServer) -> None:
        self._settings = settings
        self._host = advertise_host
        self._fork_server = fork_server
        self._process: asyncio.subprocess.Process | None = None
        self._printing: asyncio.Task[None] | None = None
        self._transports = Transports()
        self._ranks: list[psutil.Process] = []  # the engine's own processes
        self._compiler_seconds = 0.0

    async def start(self) -> None:
        self._fork_server.ensure_running()
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(frame(EngineEvent(phase="importing vLLM").SerializeToString()))  # the engine cannot yet
            self._reader, self._writer = await asyncio.open_connection(sock=ours)
            self._process = await asyncio.create_subprocess_exec(
                *forked_command("baton.engine.main", self._settings.id or "worker"),
                env=engine_environment(self._settings, self._host),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                preexec_fn=dies_with_parent(),
            )
        assert self._process.stdout
        self._printing = asyncio.create_task(self._read_printed(self._process.stdout))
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
        """Whether a compiler has run since the last call. Triton, FlashInfer and DeepGEMM run theirs as programs."""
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
        if self._printing:
            # Its output ends once the engine and its ranks have gone, and so have freed their ports and devices.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._printing, _EXIT_SECONDS)

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process:
                engine = forked_process(self._process.pid)
                return [engine, *engine.children(recursive=True)]
        return []

    async def _read_printed(self, printed: asyncio.StreamReader) -> None:
        async for line in lines_of(printed):
            if not self._transports.take(line.decode(errors="replace")) or "UCX_PROTO_INFO" in os.environ:
                with contextlib.suppress(OSError):
                    os.write(1, line)


def engine_environment(settings: WorkerSettings, host: str) -> dict[str, str]:
    defaults = {"VLLM_HOST_IP": host, **PRINT_READ_PROTOCOLS}
    if is_loopback(settings.host):
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
    elif interface := interface_of(host):
        defaults["GLOO_SOCKET_IFNAME"] = interface  # or it takes the host name's address, which often is loopback
    if ":" in host:
        defaults["UCX_TCP_AF_PRIO"] = "inet6,inet"
    return defaults | fork_environment(settings.log_level) | {"VLLM_NIXL_SIDE_CHANNEL_HOST": host}
