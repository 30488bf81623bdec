"""The engine process: `python -m baton.engine.main SOCKET_FD`."""

import contextlib
import os
import socket
import sys
import traceback

import msgspec

from baton.common.engine_channel import Channel
from baton.common.errors import one_line
from baton.common.logs import configure_logging
from baton.common.processes import long_lived_imports, parse_cpus
from baton.common.settings import WorkerSettings
from baton.v1.engine_pb2 import EngineEvent


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    settings = msgspec.json.decode(channel.receive(), type=WorkerSettings)
    configure_logging(f"{settings.id or 'worker'} engine", settings.log_format, settings.log_level)

    def tell_phase(phase: str) -> None:
        channel.send(EngineEvent(phase=phase).SerializeToString())

    try:
        tell_phase("importing vLLM")
        if settings.cpus:
            os.sched_setaffinity(0, parse_cpus(settings.cpus))
        with long_lived_imports():  # only now, so that torch sizes its thread pool for those cores
            from baton.engine.config import start_engine
            from baton.engine.loop import EngineLoop
            from baton.engine.model.pooling import PoolingLoop
            from baton.vllm_forms.arguments import shared_flags

        core, flags = start_engine(settings, tell_phase), shared_flags(settings)
        pools = core.vllm_config.model_config.runner_type == "pooling"
        loop = PoolingLoop(core, flags, channel) if pools else EngineLoop(core, settings, channel, flags)
    except Exception as error:
        if settings.log_level == "debug":
            traceback.print_exc()
        channel.send(EngineEvent(start_error=one_line(error)).SerializeToString())
        return
    with contextlib.suppress(EOFError, ConnectionError):
        loop.run()


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    # vLLM's threads would keep the process, and so the socket, open.
    os._exit(1)
