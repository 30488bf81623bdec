"""The CPU model worker, with a cache that can commit its memory as it fills, and ways round vLLM's faults on CPUs."""

import contextlib
import mmap
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.cpu_worker import CPUWorker

from baton.engine.kv.dynamic_cache import DynamicMemory
from baton.engine.model.worker import ContinuingWorker, MixingWorker
from baton.engine.platform import patches
from baton.engine.platform.hooks import hook


class _OnCpu(CPUWorker):
    @hook
    def init_device(self) -> None:
        if self.model_config.enforce_eager:
            # Even then vLLM compiles a few helpers at their first use, in a step that would stall for many seconds.
            torch.compiler.set_stance("force_eager")
            patches.use_faster_cpu_kernels()
            patches.pack_embeddings_at_first_use()
        if self.speculative_config and not self.use_v2_model_runner:
            patches.repair_v1_speculation_on_cpus()
        patches.add_collectives_for_experts()
        if self.lora_config:
            patches.run_experts_without_adapters()
        if self.parallel_config.enable_expert_parallel:
            patches.run_only_local_experts()
        with patches.shared_process_groups() if self.parallel_config.world_size == 1 else contextlib.nullcontext():
            super().init_device()

    @hook
    def compile_or_warm_up_model(self) -> Any:
        runner = self.model_runner
        if self.parallel_config.pipeline_parallel_size > 1 and runner.intermediate_tensors is None:
            # The V1 runner gets a pipeline stage's input buffers in a warm-up, which an eager CPU engine skips.
            shape = {"batch_size": runner.max_num_tokens, "dtype": self.model_config.dtype, "device": self.device}
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(**shape)
        return super().compile_or_warm_up_model()

    @hook
    def get_kv_cache_spec(self) -> dict[str, Any]:
        """vLLM's CPU kernel cannot save a recurrent state in the middle of a chunk, and would kill the engine."""
        return {
            name: replace(spec, num_prefill_checkpoint_blocks=0) if isinstance(spec, MambaSpec) else spec
            for name, spec in super().get_kv_cache_spec().items()
        }


class CpuPoolingWorker(MixingWorker, _OnCpu):
    @hook
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """A decoder's cache takes memory only as it is written. An encoder has none."""
        tensors = kv_cache_config.kv_cache_tensors
        buffer = mmap.mmap(-1, tensors[0].size, mmap.MAP_PRIVATE) if tensors else None
        with patches.kv_cache_in(buffer) if buffer else contextlib.nullcontext():
            super().initialize_from_config(kv_cache_config)


class CpuWorker(ContinuingWorker, _OnCpu):
    _memory: DynamicMemory | None = None

    @hook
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
        with patches.kv_cache_in(self._memory.buffer):
            super().initialize_from_config(kv_cache_config)

    @hook
    def execute_model(self, scheduler_output: Any) -> Any:
        if self._memory:
            self._memory.commit(scheduler_output.committed_blocks)
        return super().execute_model(scheduler_output)
