"""The CPU model worker, with a cache that can commit its memory as blocks are first used."""

import mmap
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.v1.worker.cpu_worker import CPUWorker

from baton.engine.model_worker import ContinuingWorker


class CpuWorker(ContinuingWorker, CPUWorker):
    def init_device(self) -> None:
        if self.model_config.enforce_eager:
            # Even then vLLM compiles a few helpers at their first use, in a step that would stall for many seconds.
            torch.compiler.set_stance("force_eager")
        super().init_device()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if not self.vllm_config.kv_transfer_config.get_from_extra_config("dynamic_cache", False):
            super().initialize_from_config(kv_cache_config)
            return
        with _LazyZeros(kv_cache_config.kv_cache_tensors[0].size):
            super().initialize_from_config(kv_cache_config)


class _LazyZeros(TorchFunctionMode):
    """Backs the cache's one `torch.zeros` with an anonymous mapping, which is zero without being written."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and args == (self._size,):
            return torch.frombuffer(mmap.mmap(-1, self._size, flags=mmap.MAP_PRIVATE), dtype=kwargs["dtype"])
        return func(*args, **(kwargs or {}))
