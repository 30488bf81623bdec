"""Digests of whole files. They are remembered between starts, as a model's weights can take minutes to read."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
from blake3 import blake3

_PARALLEL_FILES = 8
_READ_BYTES = 1 << 20
# A file system's clock may tick this slowly, so a younger file could still change and keep its times.
_SETTLED_NS = 2 * 10**9
_HUB_BLOB = re.compile(r"/models--[^/]+/blobs/([0-9a-f]{40}|[0-9a-f]{64})$")


class FileChanged(OSError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was being loaded; try again once it is written")


class _Stamp(NamedTuple):
    """A tool can put `modified_ns` back, but not `changed_ns`."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class _Version(NamedTuple):
    stamp: _Stamp
    digest: str


class Snapshot:
    """The state of some files before something loads them, including which of them are missing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = _versions(list(paths))

    @property
    def digests(self) -> dict[str, str]:
        """Each file's digest, by its name."""
        return {path.name: version.digest for path, version in self._versions.items() if version}

    def require_unchanged(self) -> None:
        """Call this after the load. If it passes, `digests` describes the bytes that were loaded."""
        for path, version in _versions(list(self._versions)).items():
            if version != self._versions[path]:
                raise FileChanged(path)


@contextlib.contextmanager
def unchanged(paths: Iterable[Path]) -> Iterator[str]:
    """Wraps a load. Yields a digest of the files, and raises FileChanged if they changed meanwhile."""
    snapshot = Snapshot(paths)
    yield digest_of(snapshot.digests)
    snapshot.require_unchanged()


def digest_of(value: object) -> str:
    return blake3(msgspec.json.encode(value, order="sorted")).hexdigest(20)


def _versions(paths: list[Path]) -> dict[Path, _Version | None]:
    with ThreadPoolExecutor(_PARALLEL_FILES, "digest-files") as pool:
        return dict(zip(paths, pool.map(_version, paths), strict=True))


def _version(path: Path) -> _Version | None:
    if not path.is_file():
        return None
    path = path.resolve()
    stamp = _stamp(path)
    if blob := _HUB_BLOB.search(str(path)):  # the hub's cache names a file by its hash
        return _Version(stamp, blob[1])
    is_settled = time.time_ns() - stamp.changed_ns > _SETTLED_NS
    return _Version(stamp, _remembered_digest(path, stamp) if is_settled else _read_digest(path, stamp))


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(4096)
def _remembered_digest(path: Path, stamp: _Stamp) -> str:
    """Caches each path's digest in a small file. If that is missing or damaged, the digest is computed again."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    note = cache / "baton" / "file-digests-v1" / blake3(bytes(path)).hexdigest(20)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode(note.read_bytes(), type=_Version)
        if known.stamp == stamp:
            return known.digest
    digest = _read_digest(path, stamp)
    with contextlib.suppress(OSError):
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        note.write_bytes(msgspec.json.encode(_Version(stamp, digest)))
    return digest


def _read_digest(path: Path, stamp: _Stamp) -> str:
    digest = blake3()
    with path.open("rb", buffering=0) as file:  # not mapped: a file that is cut short meanwhile would kill the process
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
    if _stamp(path) != stamp:
        raise FileChanged(path)
    return digest.hexdigest()
