"""vLLM's RAM tier, with room for checksums, and with copies for an engine that has no GPU to make them."""

import math
import mmap
import os
import time
from concurrent import futures
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from baton.common.errors import StartError
from baton.vllm_forms.patching import override


class RamTierSpec(TieringOffloadingSpec):
    """A row holds one block of one group of layers, from every rank."""

    kv_bytes_per_chunk: int

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.kv_bytes_per_chunk += mmap.PAGESIZE  # for the checksum; files are written by whole pages
        size = self.extra_config["ram_bytes"]
        # A restore may use half of the rows, so by default the longest prompt just fits.
        default_rows = 2 * sum(math.ceil(self.extra_config["window"] / each) for each in self.tokens_per_block)
        self.num_chunks = size // self.kv_bytes_per_chunk if size else default_rows
        if self.num_chunks < 2 * len(self.tokens_per_block):
            raise StartError(f"--kv-ram is too small: one block takes {self.kv_bytes_per_chunk} bytes")

    @override(TieringOffloadingSpec)
    def get_manager(self) -> Any:
        manager = super().get_manager()
        # The ranks have mapped it by now. Without a name, it is freed however the engine ends.
        os.unlink(self._scheduler_mmap.mmap_path)
        return manager

    @override(TieringOffloadingSpec)
    def get_worker(self, kv_caches: Any) -> Any:
        if not current_platform.is_cpu():
            return super().get_worker(kv_caches)
        rank = 0 if self.replicated_layout else self.config.parallel.rank
        sizes = self.kv_bytes_per_chunk, self.cpu_page_size_per_worker
        return _Copier(kv_caches, SharedOffloadRegion(self.config.engine_id, self.num_chunks, rank, *sizes))


class _Copier(OffloadingWorker):
    """Copies on a thread of its own, in the order of asking."""

    def __init__(self, kv_caches: Any, region: SharedOffloadRegion) -> None:
        self._region = region
        pairs = [
            (each.tensor.numpy(), region.create_next_worker_view(each.page_size_bytes).numpy())
            for each in kv_caches.tensors
        ]
        self._groups = [[pairs[layer.tensor_idx] for layer in group] for group in kv_caches.group_data_refs]
        self._thread = futures.ThreadPoolExecutor(1, "copy-blocks")
        self._jobs: dict[int, futures.Future[TransferResult]] = {}

    @override(OffloadingWorker)
    def submit_store(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        self._jobs[job_id] = self._thread.submit(self._copy, job_id, src_spec, dst_spec, is_store=True)
        return True

    @override(OffloadingWorker)
    def submit_load(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        self._jobs[job_id] = self._thread.submit(self._copy, job_id, dst_spec, src_spec, is_store=False)
        return True

    @override(OffloadingWorker)
    def get_finished(self) -> list[TransferResult]:
        return [self._jobs.pop(job_id).result() for job_id, job in list(self._jobs.items()) if job.done()]

    @override(OffloadingWorker)
    def wait(self, job_ids: set[int]) -> None:
        futures.wait([self._jobs[job_id] for job_id in job_ids & self._jobs.keys()])  # under the watchdog's deadline

    def _copy(self, job_id: int, blocks: Any, rows: Any, *, is_store: bool) -> TransferResult:
        began, size = time.thread_time(), 0
        groups = [group for group, count in zip(self._groups, blocks.group_sizes, strict=True) for _ in range(count)]
        for group, block, row in zip(groups, blocks.block_ids, rows.block_ids, strict=True):
            for cache, ram in group:
                source, target = (cache[block], ram[row]) if is_store else (ram[row], cache[block])
                target[:] = source
                size += target.nbytes
        return TransferResult(job_id, True, size, time.thread_time() - began)
