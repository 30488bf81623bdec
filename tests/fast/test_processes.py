"""Children of a process that uses gRPC."""

import subprocess
import sys

from harness.programs import ENVIRONMENT

START_CHILDREN = """
import subprocess
from concurrent.futures import ThreadPoolExecutor
import grpc
from baton.common.processes import dies_with_parent

server = grpc.server(ThreadPoolExecutor(1))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
    grpc.channel_ready_future(channel).result(30)
    for _ in range(20):
        subprocess.run(["true"], preexec_fn=dies_with_parent(), check=True, timeout=30)
server.stop(None).wait(30)
"""


def test_grpcs_fork_handlers_do_not_run_in_a_child():
    """They crash only a few children in a hundred, but write a line at every fork."""
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("GRPC_")}
    command = [sys.executable, "-c", START_CHILDREN]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
