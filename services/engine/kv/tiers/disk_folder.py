"""Keeps track of the files under `--kv-disk`, which other workers may share, and holds them within their size."""

import contextlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

FORMAT = "baton-kv-v1"
_BUCKETS = [f"{number:02x}" for number in range(256)]
_FILE_NAME = re.compile(r"([0-9a-f]{16})-((?:[0-9a-f]{2})+)\.bin(_\d+\.tmp)?")
# Trimming looks at every file, so it makes room for many more than one.
_SHARE_AFTER_TRIM = 0.9
_SCAN_SECONDS = 2.0
_SCAN_SHARE_OF_A_CORE = 0.02


class DiskFolder:
    """A file is named by its model's namespace and its block's key. All namespaces share the size.

    Only `holds`, `take_changes` and `used_bytes` leave the disk alone, and so may be used in a step.
    """

    def __init__(self, root: Path, namespace: str, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.used_bytes = 0
        self._root = root
        self._namespace = namespace
        self._sizes: dict[str, dict[str, int]] = {bucket: {} for bucket in _BUCKETS}
        self._listed_at: dict[str, float] = {}
        self._changes: deque[tuple[bytes, int]] = deque()
        self._noting, self._trimming = threading.Lock(), threading.Lock()

    def path(self, key: bytes) -> str:
        return os.path.join(self._root, *self._place(key))

    def holds(self, key: bytes) -> bool:
        bucket, name = self._place(key)
        return name in self._sizes[bucket]

    def take_changes(self) -> Iterator[tuple[bytes, int]]:
        """Yields (key, 1) for each file that has appeared, and (key, -1) for each that has gone."""
        while self._changes:
            yield self._changes.popleft()

    def check(self, key: bytes) -> bool:
        """Whether the file is there now, whoever wrote it."""
        self._stat(*self._place(key))
        return self.holds(key)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Marks a prefix as used. Its end becomes older than its start, and so is trimmed first."""
        now = time.time_ns()
        for position, key in enumerate(filter(self.holds, keys)):
            with contextlib.suppress(OSError):
                os.utime(self.path(key), ns=(now, now - 1000 * position))

    def remove(self, key: bytes) -> None:
        self._remove(*self._place(key))

    def make_room(self, size: int, *, is_disk_full: bool = False) -> None:
        with self._trimming:
            if not (is_disk_full or self.used_bytes + size > self.most_bytes):
                return
            self.scan()
            places = [(bucket, name) for bucket, sizes in self._sizes.items() for name in list(sizes)]
            by_age = sorted(places, key=lambda place: self._stat(*place))
            kept = _SHARE_AFTER_TRIM * min(self.most_bytes, self.used_bytes if is_disk_full else self.most_bytes)
            for place in by_age:
                if self.used_bytes + size <= kept:
                    break
                self._remove(*place)

    def scan(self) -> None:
        for bucket, sizes in self._sizes.items():
            known, now, names = set(sizes), time.time(), set()
            with contextlib.suppress(OSError):
                # With some slack, as a file server has a clock of its own.
                if os.stat(self._root / bucket).st_mtime < self._listed_at.get(bucket, 0.0) - _SCAN_SECONDS:
                    continue
                names = set(filter(_FILE_NAME.fullmatch, os.listdir(self._root / bucket)))
            self._listed_at[bucket] = now
            for name in names ^ known:
                self._stat(bucket, name)

    def keep_scanning(self) -> None:
        while True:
            began = time.thread_time()
            self.scan()
            self.make_room(0)
            time.sleep(max(_SCAN_SECONDS, (time.thread_time() - began) / _SCAN_SHARE_OF_A_CORE))

    def _place(self, key: bytes) -> tuple[str, str]:
        return _BUCKETS[key[0]], f"{self._namespace}-{key.hex()}.bin"

    def _stat(self, bucket: str, name: str) -> int:
        """Notes the file as it is. Returns when it was last used."""
        try:
            status = os.stat(os.path.join(self._root, bucket, name))
        except OSError:
            self._note(bucket, name, None)
            return 0
        self._note(bucket, name, status.st_size)
        return status.st_mtime_ns

    def _remove(self, bucket: str, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._root, bucket, name))
        self._note(bucket, name, None)

    def _note(self, bucket: str, name: str, size: int | None) -> None:
        with self._noting:
            sizes = self._sizes[bucket]
            before = sizes.get(name)
            if size is None:
                sizes.pop(name, None)
            else:
                sizes[name] = size
            self.used_bytes += (size or 0) - (before or 0)
            change = (size is not None) - (before is not None)
            if change and (parts := _FILE_NAME.fullmatch(name)) and parts[1] == self._namespace and not parts[3]:
                self._changes.append((bytes.fromhex(parts[2]), change))
