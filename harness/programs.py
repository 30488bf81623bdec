"""Runs other programs: tools, and servers that end with their test."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from baton.common.processes import dies_with_parent

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
# As the user had it: importing vLLM changes this process's.
ENVIRONMENT = dict(os.environ)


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
            time.sleep(0.2)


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
