"""The CPU model worker, with a cache that can commit its memory as it fills."""

import mmap
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.v1.worker.cpu_worker import CPUWorker

from baton.engine.dynamic_cache import DynamicMemory
from baton.engine.model_worker import ContinuingWorker


class CpuWorker(ContinuingWorker, CPUWorker):
    _memory: DynamicMemory | None = None

    def init_device(self) -> None:
        if self.model_config.enforce_eager:
            # Even then vLLM compiles a few helpers at their first use, in a step that would stall for many seconds.
            torch.compiler.set_stance("force_eager")
        super().init_device()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if not self.vllm_config.kv_transfer_config.get_from_extra_config("dynamic_cache", False):
            super().initialize_from_config(kv_cache_config)
            return
        tensors = kv_cache_config.kv_cache_tensors
        regions = [
            (tensor.offset + layer * tensor.layer_stride, tensor.block_stride)
            for tensor in tensors
            for layer in range(len(tensor.layers) if tensor.layer_stride > tensor.block_stride else 1)
        ]
        self._memory = DynamicMemory(tensors[0].size, regions)
        with _ZerosFrom(self._memory.buffer):
            super().initialize_from_config(kv_cache_config)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._memory:
            self._memory.commit(scheduler_output.committed_blocks)
        return super().execute_model(scheduler_output)


class _ZerosFrom(TorchFunctionMode):
    """Gives the cache's one `torch.zeros` this buffer."""

    def __init__(self, buffer: mmap.mmap) -> None:
        super().__init__()
        self._buffer = buffer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and args == (len(self._buffer),):
            return torch.frombuffer(self._buffer, dtype=kwargs["dtype"])
        return func(*args, **(kwargs or {}))
