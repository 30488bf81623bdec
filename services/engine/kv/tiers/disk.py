"""The disk, as a secondary tier of vLLM's.

vLLM's own file system tier has no checksums and no limit on its size, and a slow disk would fill the RAM tier.
"""

import errno
import functools
import logging
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from vllm.v1.kv_offload.base import LookupResult, Medium, RequestOffloadingContext
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block, probe_o_direct
from vllm.v1.kv_offload.tiering.fs.thread_pool import DualQueueThreadPool

from baton.common.errors import StartError
from baton.engine.kv.tiers.disk_folder import FORMAT, DiskFolder
from baton.vllm_forms.patching import override

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32
_THREADS = 4  # for reads, and as many for writes
_STUCK_SECONDS = 1.0
_WARNING_SECONDS = 60.0
# A disk that was too slow to use gets another try after this long.
_SPEED_SECONDS = 30.0


class AdapterRevision(NamedTuple):
    """A block's key has only its adapter's name and path, and the files there may change across a restart."""

    digest: str


class DiskTier(SecondaryTierManager):
    """A file is one row of the RAM tier. It ends in a checksum of its data, its key, the model and the adapter."""

    medium = Medium.STORAGE
    folder: DiskFolder

    def __init__(
        self, offloading_spec: Any, primary_kv_view: memoryview, root_dir: str, most_bytes: int, **options: Any
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, **options)
        self._root, self._most_bytes = Path(root_dir).expanduser().absolute() / FORMAT, most_bytes
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()  # the folder may be there, but read-only
        except OSError as error:
            raise StartError(f"--kv-disk {root_dir} cannot be used: {error.strerror}") from None
        if most_bytes < 2 * _THREADS * self.block_size_bytes:
            raise StartError(f"--kv-disk-size is too small: one block takes {self.block_size_bytes} bytes")
        self.read_seconds: deque[float] = deque(maxlen=1024)
        self._last_read = -_SPEED_SECONDS, 0.0  # when it ended, and its seconds for each block
        self._spec, self._ram, self._bytes = offloading_spec, primary_kv_view, primary_kv_view.cast("B")
        self._is_direct = probe_o_direct(str(self._root))
        self._pool = DualQueueThreadPool(_THREADS, _THREADS, "kv-disk")
        self._rows_to_write: dict[int, int] = {}  # by job
        self._keys_read: dict[int, list[bytes]] = {}  # by job; vLLM keeps them even if a later file is bad
        self._skipped: list[JobResult] = []
        self._finder = ThreadPoolExecutor(1, "find-blocks")
        self._finds: deque[float] = deque()  # when each one that is not done was asked for
        self._warned_at = -_WARNING_SECONDS

    def open(self, model: bytes) -> None:
        """`model` identifies all that affects KV, except how the KV is divided among ranks."""
        layout = FileMapper.from_offloading_spec("", self._spec, self._spec.blocks_per_chunk, parallel_agnostic=True)
        shape = layout.get_run_config(), self._spec.config.parallel.world_size, self.block_size_bytes
        self._namespace = blake3(model + repr(shape).encode()).hexdigest(8)
        self.folder = DiskFolder(self._root, self._namespace, self._most_bytes)
        threading.Thread(target=self.folder.keep_scanning, name="scan-blocks", daemon=True).start()

    @property
    def block_seconds(self) -> float:
        """How long the read of a block takes, or 0 if that is not known."""
        ended, seconds = self._last_read
        return seconds if time.monotonic() < ended + _SPEED_SECONDS else 0.0

    def find(self, keys: Sequence[bytes]) -> Future[None]:
        """Looks for files that other workers have written since the last scan. A stuck disk has none."""
        found: Future[None] = Future()
        if self._finds and time.monotonic() - self._finds[0] > _STUCK_SECONDS:
            found.set_result(None)
        else:
            self._finds.append(time.monotonic())
            self._finder.submit(self._find, keys, found)
        return found

    @override(SecondaryTierManager)
    def on_new_request(self, req_context: Any) -> Any:
        return RequestOffloadingContext()

    @override(SecondaryTierManager)
    def lookup(self, key: bytes, req_context: Any) -> Any:
        return LookupResult.HIT if self.folder.holds(key) else LookupResult.MISS

    @override(SecondaryTierManager)
    def submit_store(self, job_metadata: Any) -> None:
        """A row cannot be evicted until it is written, so a slow disk may hold only half of them."""
        if 2 * sum(self._rows_to_write.values()) > len(self._ram):
            self._warn("it is slower than the engine, so some blocks are not written")
            self._skipped.append(JobResult(job_metadata.job_id, success=False))
        else:
            self._rows_to_write[job_metadata.job_id] = len(job_metadata.keys)
            self._pool.enqueue_store(job_metadata.job_id, 1, [functools.partial(self._write, job_metadata)])

    @override(SecondaryTierManager)
    def submit_load(self, job_metadata: Any) -> None:
        self._keys_read[job_metadata.job_id] = []
        self._pool.enqueue_load(job_metadata.job_id, 1, [functools.partial(self._read, job_metadata)])

    @override(SecondaryTierManager)
    def get_finished_jobs(self) -> Iterable[JobResult]:
        results, self._skipped = self._skipped, []
        for job_id, success, seconds in self._pool.get_finished():
            self._rows_to_write.pop(job_id, None)
            results.append(JobResult(job_id, success, self._keys_read.pop(job_id, None), seconds))
        return results

    @override(SecondaryTierManager)
    def drain_jobs(self) -> None:
        self._pool.wait_idle()

    def _find(self, keys: Sequence[bytes], found: Future[None]) -> None:
        for key in keys:
            if not self.folder.holds(key):
                self.folder.check(key)
        found.set_result(None)
        self.folder.touch(keys)
        self._finds.popleft()

    def _write(self, job: Any) -> None:
        size = self.block_size_bytes
        for key, row in zip(job.keys, job.chunk_ids.tolist(), strict=True):
            if self.folder.check(key):
                continue
            kv, checksum = self._parts_of(row)
            checksum[:] = self._checksum(job, key, kv)
            self.folder.make_room(_THREADS * size)
            try:
                batch_store_block([self.folder.path(key)], self._ram, [row * size], size, self._is_direct)
                os.chmod(self.folder.path(key), 0o600)
            except OSError as error:
                self._warn(f"a block could not be written: {error}")
                self.folder.make_room(size, is_disk_full=error.errno in (errno.ENOSPC, errno.EDQUOT))
                return
            self.folder.check(key)

    def _read(self, job: Any) -> None:
        size, began = self.block_size_bytes, time.monotonic()
        for key, row in zip(job.keys, job.chunk_ids.tolist(), strict=True):
            kv, checksum = self._parts_of(row)
            try:
                batch_load_block([self.folder.path(key)], self._ram, [row * size], size, self._is_direct)
                if checksum != self._checksum(job, key, kv):
                    raise OSError(f"{self.folder.path(key)} does not match its checksum, so its tokens are computed")
            except OSError:
                self.folder.remove(key)
                raise
            self._keys_read[job.job_id].append(key)
        ended = time.monotonic()
        self.read_seconds.append(ended - began)
        self._last_read = ended, (ended - began) / len(job.keys)

    def _parts_of(self, row: int) -> tuple[memoryview, memoryview]:
        """Returns the row's KV and its checksum."""
        whole = self._bytes[row * self.block_size_bytes : (row + 1) * self.block_size_bytes]
        return whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]

    def _checksum(self, job: Any, key: bytes, kv: memoryview) -> bytes:
        checksum = blake3(repr((self._namespace, key, job.req_context.get_state(AdapterRevision))).encode())
        return bytes(checksum.update(kv).digest(_CHECKSUM_BYTES))

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("--kv-disk: %s", problem)
