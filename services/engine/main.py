"""The engine process: `python -m baton.engine.main WORKER_ID`, with a socket to its worker as its standard input."""

import contextlib
import os
import socket
import traceback

import msgspec

from baton.common.engine_channel import Channel
from baton.common.errors import one_line
from baton.common.logs import configure_logging
from baton.common.nodes import NodeLayout
from baton.common.processes import long_lived_imports, parse_cpus
from baton.common.settings import WorkerSettings
from baton.v1.engine_pb2 import EngineEvent


def main() -> None:
    channel = Channel(socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # or its ranks would keep the socket open
    settings = msgspec.json.decode(channel.receive(), type=WorkerSettings)
    configure_logging(f"{settings.id or 'worker'} engine", settings.log_format, settings.log_level)

    def tell(event: EngineEvent) -> None:
        channel.send(event.SerializeToString())

    try:
        with long_lived_imports():
            if settings.cpus:
                _run_on(parse_cpus(settings.cpus))
            from baton.engine.config import run_headless, start_engine
            from baton.engine.loop import EngineLoop
            from baton.vllm_forms.arguments import shared_flags

        if NodeLayout.of(settings.vllm_args).is_headless:
            run_headless(settings, tell)
            return
        loop = EngineLoop(start_engine(settings, tell), settings, channel, shared_flags(settings))
    except Exception as error:
        if settings.log_level == "debug":
            traceback.print_exc()
        tell(EngineEvent(start_error=one_line(error)))
        return
    with contextlib.suppress(EOFError, ConnectionError):
        loop.run()


def _run_on(cores: set[int]) -> None:
    """Loads OpenMP before it restricts the cores. OpenMP slows down with more threads than it saw cores at first."""
    import torch

    os.sched_setaffinity(0, cores)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(len(cores))  # or vLLM chooses a number itself
        torch.set_num_threads(len(cores))


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    # vLLM's threads would keep the process, and so the socket, open.
    os._exit(1)
