"""The folder in which `baton up` keeps all of its state."""

import argparse
import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from baton.common.errors import StartError

FORMAT = "baton-data-v1"

_DRAFT_PREFIX = ".draft-"
_OWNER_SECONDS = 1.0  # for a `baton up` that has just been killed
_CHILDREN_SECONDS = 60.0


@dataclass(frozen=True)
class DataDir:
    path: Path
    children_lock: int  # a descriptor for every service to inherit, so that the next start waits until all have gone

    @property
    def run(self) -> Path:
        """The folder for files that are deleted when `baton up` ends."""
        return self.path / "run"

    @property
    def redis(self) -> Path:
        return self.path / "redis"

    @property
    def calibration(self) -> Path:
        return self.path / "calibration"

    @property
    def files(self) -> Path:
        return self.path / "files"

    def keep_compile_caches(self) -> None:
        """Sets the variables that the user has not. Call it before the fork server starts, which must have them."""
        caches = self.path / "compiled"
        # With TRITON_CACHE_DIR, vLLM would no longer keep a model's kernels under that model's key.
        folders = {"VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_HOME": "triton"}
        os.environ.update({name: str(caches / folder) for name, folder in folders.items() if not os.environ.get(name)})
        # What vLLM learns of its model classes takes it seconds and depends only on its source, so clusters share it.
        shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vllm", "modelinfos")
        with contextlib.suppress(OSError):
            shared.mkdir(parents=True, exist_ok=True)
            (caches / "vllm").mkdir(0o700, parents=True, exist_ok=True)
            (caches / "vllm" / shared.name).symlink_to(shared)

    def admin_key(self) -> str:
        file = self.path / "admin-key"
        with naming_failures(self.path):
            if not (file.exists() and file.read_text().strip()):
                write_private(file, f"{secrets.token_hex(24)}\n")
            return file.read_text().strip()


def data_dir_path(args: argparse.Namespace) -> Path:
    if args.data_dir:
        return Path(os.path.abspath(os.path.expanduser(args.data_dir)))
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = state if state.is_absolute() else Path(os.path.expanduser("~/.local/state")).absolute()
    return state / "baton" / f"{quote(os.fsencode(args.cluster), safe='')}-{args.port}"


@contextlib.contextmanager
def open_data_dir(path: Path) -> Iterator[DataDir]:
    with contextlib.ExitStack() as stack:
        with naming_failures(path):
            path.mkdir(0o700, parents=True, exist_ok=True)
            check_data_dir(path)
            path.chmod(0o700)
            if not (path / "format").exists():
                write_private(path / "format", f"{FORMAT}\n")
            _lock(stack, path / "up.lock", _OWNER_SECONDS, "another `baton up`")
            data = DataDir(path, _lock(stack, path / "children.lock", _CHILDREN_SECONDS, "an earlier start's services"))
            shutil.rmtree(data.run, ignore_errors=True)
            data.run.mkdir(0o700)
            stack.callback(shutil.rmtree, data.run, ignore_errors=True)
        yield data


def check_data_dir(path: Path) -> None:
    """Raises StartError if the folder cannot be used. Changes nothing."""
    with naming_failures(path):
        if not os.access(next(each for each in (path, *path.parents) if each.exists()), os.W_OK):
            raise PermissionError(errno.EACCES, "it cannot be written")
        if not path.exists():
            return
        names = {name for name in os.listdir(path) if not name.startswith(_DRAFT_PREFIX)} - {"lost+found"}
        if path.stat().st_uid != os.geteuid():
            raise StartError(f"{path} belongs to another user; give a --data-dir of your own, such as a new one in it")
        if names and "format" not in names:
            raise StartError(f"{path} holds other files, such as {min(names)!r}; give a new or empty --data-dir")
        if names and (found := (path / "format").read_text(errors="replace").strip()) != FORMAT:
            raise StartError(
                f"{path} has the format {found[:40]!r}, and this Baton reads {FORMAT!r}; "
                "upgrade Baton, or give another --data-dir"
            )


def write_private(path: Path, text: str) -> None:
    """A reader finds all of the text or the file as it was, even after a power cut."""
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextlib.contextmanager
def naming_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StartError(f"cannot keep state in {folder}: {cause}. Fix that, or give another --data-dir") from None


def _lock(stack: contextlib.ExitStack, path: Path, seconds: float, holder: str) -> int:
    """Returns the descriptor. The lock is released when the last process that has it ends, even by a crash."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, descriptor)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.05)
    raise StartError(f"{path.parent} is in use by {holder} (`fuser {path}` names the processes)")
