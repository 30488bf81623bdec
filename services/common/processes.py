"""Child processes that cannot outlive their parent, and what they share of a machine."""

import asyncio
import contextlib
import ctypes
import fcntl
import gc
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

_PR_SET_PDEATHSIG = 1

# A `preexec_fn` takes a full fork, where gRPC's fork handlers can crash the child before its exec.
# Set on import, as gRPC reads it when the first channel or server is made.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def dies_with_parent() -> Callable[[], None]:
    """A `preexec_fn` that has Linux kill the child when this thread ends, even by SIGKILL."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return arm


async def kill_group(process: asyncio.subprocess.Process) -> None:
    """Kills a child that was started in a new session, with whatever it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), 10)


async def lines_of(pipe: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Drops a line that is longer than the reader's limit."""
    while not pipe.at_eof():
        with contextlib.suppress(ValueError):
            yield await pipe.readline()


def parse_cpus(text: str) -> set[int]:
    """`0-2,8` is {0, 1, 2, 8}."""
    cpus: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), min(int(last or first), 65535) + 1))
    return cpus


def share(devices: Sequence[str], users: int, each: int | None = None) -> list[list[str]]:
    """Neighbouring devices for each user. With too few to go round, users share them in turn."""
    each = each or max(1, len(devices) // users)
    return [[devices[(user * each + offset) % len(devices)] for offset in range(each)] for user in range(users)]


@contextlib.contextmanager
def holding_locks(paths: Iterable[str]) -> Iterator[None]:
    """Blocks until it holds every lock. Linux releases them if the process dies."""
    with contextlib.ExitStack() as files:
        for path in sorted(paths):
            fcntl.flock(files.enter_context(open(path, "a")), fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def long_lived_imports() -> Iterator[None]:
    """vLLM's modules are a million objects that never die. Looking for garbage among them is a sixth of a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
