"""Runs other programs: tools, and servers that end with their test."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from baton.common.fork_proxy import SERVER_VARIABLE
from baton.common.forking import ForkServer, fork_environment, forked_process
from baton.common.processes import dies_with_parent

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
# As the user had it: importing vLLM changes this process's.
ENVIRONMENT = dict(os.environ) | {SERVER_VARIABLE: secrets.token_hex(16)}


class ProgramFailed(Exception):
    pass


def find(program: str | Path) -> str:
    path = shutil.which(program, path=f"{ROOT / '.tools/bin'}:{os.environ['PATH']}")
    if not path:
        raise RuntimeError(f"{program} is missing: run scripts/install-tools {program}")
    return str(path)


def run(program: str | Path, *arguments: object, timeout: float = 120, **options) -> str:
    """The program's output. A failure raises with all that it printed."""
    command = [find(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **{"env": ENVIRONMENT} | options)
    if result.returncode:
        raise ProgramFailed(f"{' '.join(command)}\n{result.stdout}{result.stderr}")
    return result.stdout


class Server:
    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self.process = process
        self.log = log

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if (status := self.process.poll()) is not None or time.monotonic() > deadline:
                why = f"{seconds:g} s passed" if status is None else f"the server exited with status {status}"
                end = self.log.read_text()[-4000:]
                raise RuntimeError(f"Gave up waiting until {what}: {why}. {self.log} ends:\n{end}")
            time.sleep(0.05)


@contextlib.contextmanager
def serving(log: Path, program: str, *arguments: object, **options) -> Iterator[Server]:
    """Runs a server, and in the end kills whatever is left of its process group."""
    command = [find(program), *map(str, arguments)]
    options.setdefault("env", ENVIRONMENT)
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, preexec_fn=dies_with_parent(), **options
        )
    try:
        yield Server(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(30)


@contextlib.contextmanager
def fork_server(env: dict = ENVIRONMENT) -> Iterator[None]:
    """One import of vLLM for all routers and engines with this environment. Others start the way that a user's do."""
    with contextlib.closing(ForkServer(fork_environment("info", env))) as server:
        server.ensure_running()
        yield


def engine_of(worker_pid: int, worker_id: str | None = None) -> psutil.Process | None:
    """The id tells apart the data-parallel ranks of one process."""
    for child in psutil.Process(worker_pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if {"baton.engine.main", worker_id} <= {*child.cmdline(), None}:
                return forked_process(child.pid)
    return None


def descendants(pid: int) -> list[psutil.Process]:
    """With those that another's fork server has forked for them."""
    found = dict.fromkeys(psutil.Process(pid).children(recursive=True))
    for process in list(found):
        with contextlib.suppress(psutil.NoSuchProcess):
            forked = forked_process(process.pid)
            found |= dict.fromkeys([forked, *forked.children(recursive=True)])
    return list(found)
