"""vLLM's file system tier, with checksums, a size, and no wait for the disk in any step."""

import errno
import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager

from baton.common.errors import StartError
from baton.engine.kv.tiers.disk_folder import FORMAT, DiskFolder

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32
_THREADS = 4  # for reads, and as many for writes
_STUCK_SECONDS = 1.0
_WARNING_SECONDS = 60.0


class AdapterRevision(NamedTuple):
    """A block's key has its adapter's name and path. The files there may be others after a restart."""

    digest: str


class DiskTier(FileSystemTierManager):
    """A file is one row of the RAM tier, which ends in a checksum of the rest and of what it is the KV of."""

    folder: DiskFolder

    def __init__(self, root_dir: str, most_bytes: int, **options: Any) -> None:
        self._root, self._most_bytes = Path(root_dir).expanduser().absolute() / FORMAT, most_bytes
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            super().__init__(root_dir=str(self._root), n_read_threads=_THREADS, n_write_threads=_THREADS, **options)
            os.chmod(self.file_mapper.get_config_file_path(), 0o600)
        except OSError as error:
            raise StartError(f"--kv-disk {root_dir} cannot be used: {error.strerror}") from None
        if most_bytes < 2 * _THREADS * self._block_size:
            raise StartError(f"--kv-disk-size is too small: one block takes {self._block_size} bytes")
        self.read_seconds: deque[float] = deque(maxlen=1024)
        self._rows = self._primary_kv_view.cast("B")
        self._writing: dict[int, int] = {}  # rows by job
        self._finder = ThreadPoolExecutor(1, "find-blocks")
        self._finds: deque[float] = deque()  # when each one that is not done was asked for
        self._warned_at = -_WARNING_SECONDS

    def open(self, model: bytes) -> None:
        """`model` names all that shapes KV, but for its division among ranks."""
        shape = self.file_mapper.get_run_config(), self._offloading_spec.config.parallel.world_size, self._block_size
        self._namespace = blake3(model + repr(shape).encode()).hexdigest(8)
        self.folder = DiskFolder(self._root, self._namespace, self._most_bytes)
        threading.Thread(target=self.folder.keep_scanning, name="scan-blocks", daemon=True).start()

    def find(self, keys: Sequence[bytes]) -> Future[None]:
        """Looks for files that other workers have written since the last scan. A stuck disk has none."""
        found: Future[None] = Future()
        if self._finds and time.monotonic() - self._finds[0] > _STUCK_SECONDS:
            found.set_result(None)
        else:
            self._finds.append(time.monotonic())
            self._finder.submit(self._find, keys, found)
        return found

    def lookup(self, key: bytes, req_context: Any) -> Any:
        return LookupResult.HIT if self.folder.holds(key) else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        """A row cannot be evicted until it is written, so a slow disk may hold only half of them."""
        is_behind = 2 * sum(self._writing.values()) > len(self._primary_kv_view)
        if is_behind:
            self._warn("it is slower than the engine, so some blocks are not written")
            self._pool._finished_q.append((job_metadata.job_id, False, 0.0))
        else:
            self._writing[job_metadata.job_id] = len(job_metadata.keys)
            self._pool.enqueue_store(job_metadata.job_id, 1, [functools.partial(self._write, job_metadata)])

    def submit_load(self, job_metadata: Any) -> None:
        self._load_job_keys[job_metadata.job_id] = list(job_metadata.keys)
        self._pool.enqueue_load(job_metadata.job_id, 1, [functools.partial(self._read, job_metadata)])

    def get_finished_jobs(self) -> Iterable[Any]:
        results: list[Any] = super().get_finished_jobs()
        for result in results:
            self._writing.pop(result.job_id, None)
        return results

    def _find(self, keys: Sequence[bytes], found: Future[None]) -> None:
        for key in keys:
            if not self.folder.holds(key):
                self.folder.check(key)
        found.set_result(None)
        self.folder.touch(keys)
        self._finds.popleft()

    def _write(self, job: Any) -> None:
        size = self._block_size
        for key, row in zip(job.keys, job.chunk_ids.tolist(), strict=True):
            if self.folder.check(key):
                continue
            self._rows[(row + 1) * size - _CHECKSUM_BYTES : (row + 1) * size] = self._checksum(job, key, row)
            self.folder.make_room(_THREADS * size)
            try:
                batch_store_block(
                    [self.folder.path(key)], self._primary_kv_view, [row * size], size, self._use_o_direct
                )
                os.chmod(self.folder.path(key), 0o600)
            except OSError as error:
                self._warn(f"a block could not be written: {error}")
                self.folder.make_room(size, is_disk_full=error.errno in (errno.ENOSPC, errno.EDQUOT))
                return
            self.folder.check(key)

    def _read(self, job: Any) -> None:
        size, began = self._block_size, time.monotonic()
        for count, (key, row) in enumerate(zip(job.keys, job.chunk_ids.tolist(), strict=True)):
            self._load_progress[job.job_id] = count
            try:
                batch_load_block([self.folder.path(key)], self._primary_kv_view, [row * size], size, self._use_o_direct)
                if self._rows[(row + 1) * size - _CHECKSUM_BYTES : (row + 1) * size] != self._checksum(job, key, row):
                    raise OSError(f"{self.folder.path(key)} does not match its checksum, so its tokens are computed")
            except OSError:
                self.folder.remove(key)
                raise
        self.read_seconds.append(time.monotonic() - began)

    def _checksum(self, job: Any, key: bytes, row: int) -> bytes:
        checksum = blake3(repr((self._namespace, key, job.req_context.get_state(AdapterRevision))).encode())
        checksum.update(self._rows[row * self._block_size : (row + 1) * self._block_size - _CHECKSUM_BYTES])
        return bytes(checksum.digest(_CHECKSUM_BYTES))

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("--kv-disk: %s", problem)
