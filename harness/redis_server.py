"""A real redis-server on a port of its own, which comes back empty when it is restarted."""

import socket
import subprocess
import tempfile
import time
from pathlib import Path

from baton.common.network import free_ports
from baton.common.processes import dies_with_parent
from harness.programs import find


class RedisServer:
    def __init__(self, *config: str, program: str = "redis-server") -> None:
        """`{port}` in a line of the configuration is the server's port."""
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        self._program = find(program)
        self._config = "\n".join(["bind 127.0.0.1", "port {port}", 'save ""', *config]).format(port=self.port)

    def __enter__(self) -> "RedisServer":
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *exception) -> None:
        self.kill()
        self._folder.cleanup()

    def start(self) -> None:
        config = Path(self._folder.name, "redis.conf")
        config.write_text(self._config)
        self.process = subprocess.Popen(
            [self._program, config], cwd=self._folder.name, stdout=subprocess.DEVNULL, preexec_fn=dies_with_parent()
        )
        for _ in range(1000):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.01)
        raise TimeoutError("redis-server did not start")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait(10)
