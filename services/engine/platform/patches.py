"""Every patch of vLLM in an engine, each with its reason. A patch whose target has changed stops the start."""

import contextlib
import dataclasses
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.distributed import GroupCoordinator, nixl_utils
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import linear, utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from baton.engine.platform import cpu_attention, cpu_collectives, cpu_kernels
from baton.vllm_forms.patching import patch, patched, refuse_this_vllm

_NIXL_PROGRESS_DELAY_MICROSECONDS = 100_000


# Patches for every device.


def load_adapters_with(lora_manager: Any, load: Callable[[Any], Any]) -> None:
    """vLLM can take a LoRA adapter only from files, and a mix of adapters has none."""
    patch(lora_manager, "_load_adapter", load, used_by=lora_manager.add_adapter)


def evict_in_order(block_pool: Any, queue: Any) -> None:
    """vLLM evicts the least recently used prefix, so a long batch would push out all others."""
    patch(block_pool, "free_block_queue", queue, used_by=block_pool.get_new_blocks)


def use_every_grammar_backend(core: Any) -> None:
    """vLLM compiles all grammars with the first one's back end, though `auto` has chosen one for each.

    Each back end gets a manager of its own. Their masks are alike, so the engine's manager can still apply them all.
    """
    manager, compilers = core.structured_output_manager, {}

    def grammar_init(request: Any) -> None:
        if request.structured_output_request is None:
            return
        backend = request.sampling_params.structured_outputs._backend
        if backend not in compilers:
            compilers[backend] = type(manager)(manager.vllm_config)
        compilers[backend].grammar_init(request)
        manager.backend = manager.backend or compilers[backend].backend  # only to allocate masks

    patch(manager, "grammar_init", grammar_init, used_by=core.preprocess_add_request)


def keep_adapters_in_dummy_runs(runner: Any) -> None:
    """A data-parallel rank without work runs a dummy batch, where vLLM would add dummy adapters and then remove all.

    Call it once the engine has warmed up, which needs those adapters.
    """

    def without_adapters(lora_config: Any, num_scheduled_tokens: Any, *arguments: Any, **options: Any) -> Any:
        return runner.maybe_select_dummy_loras(lora_config, num_scheduled_tokens)

    patch(runner, "maybe_dummy_run_with_lora", without_adapters, used_by=runner._dummy_run)


# Patches for CPUs.


def shared_process_groups() -> contextlib.AbstractContextManager[None]:
    """vLLM makes a dozen process groups of the same ranks, and each group's thread wakes a hundred times a second."""
    make_group = functools.cache(torch.distributed.new_group)

    def new_group(ranks: Any, *arguments: Any, **options: Any) -> Any:
        is_world = len(ranks) == torch.distributed.get_world_size()
        return torch.distributed.group.WORLD if is_world else make_group(tuple(ranks))

    return patched(torch.distributed, "new_group", new_group, used_by=GroupCoordinator.__init__)


def add_collectives_for_experts() -> None:
    """Data-parallel ranks exchange their tokens with these two, which the CPU's communicator lacks."""
    patch(CpuCommunicator, "all_gatherv", cpu_collectives.all_gatherv, used_by=GroupCoordinator.all_gatherv)
    patch(CpuCommunicator, "reduce_scatterv", cpu_collectives.reduce_scatterv, used_by=GroupCoordinator.reduce_scatterv)


def run_only_local_experts() -> None:
    """vLLM's CPU kernels ignore `expert_map`, and would take the number of another rank's expert for one of theirs."""
    run = FusedMoEKernelModularImpl._fused_experts

    def run_local(self: Any, **given: Any) -> Any:
        if given["expert_map"] is None:
            return run(self, **given)
        ids = given["expert_map"][given["topk_ids"]].to(given["topk_ids"].dtype)
        local = {"topk_ids": ids.clamp(min=0), "topk_weights": given["topk_weights"] * (ids >= 0), "expert_map": None}
        output = run(self, **given | local)
        # With this option a token has one expert, and the kernel ignores its weight.
        return output.mul_(ids >= 0) if given["apply_router_weight_on_input"] else output

    patch(FusedMoEKernelModularImpl, "_fused_experts", run_local, used_by=FusedMoEKernelModularImpl.apply)


def run_experts_without_adapters() -> None:
    """With --enable-lora vLLM takes a Triton kernel for the experts, even if no adapter may change them."""
    module = unquantized_fused_moe_method
    select = module.select_unquantized_moe_backend

    def select_plain(moe_config: Any) -> Any:
        return select(dataclasses.replace(moe_config, is_lora_enabled=False))

    patch(module, "select_unquantized_moe_backend", select_plain, used_by=module.UnquantizedFusedMoEMethod.__init__)


def register_cpu_kernels_once() -> None:
    """The fork server calls this. vLLM would scan every module in each fork, which copies their shared memory."""
    current_platform.register_triton_kernel_overrides()
    patch(current_platform, "register_triton_kernel_overrides", lambda: None, used_by=WorkerWrapperBase.init_worker)


def use_faster_cpu_kernels() -> None:
    """vLLM has no hook for the matmul of unquantized layers on a CPU."""
    user = linear.UnquantizedLinearMethod.process_weights_after_loading
    patch(utils, "dispatch_cpu_unquantized_gemm", cpu_kernels.choose_matmul, used_by=user)
    cpu_kernels.use_norm_kernel()
    cpu_attention.use_on_avx2()


def pack_embeddings_at_first_use() -> None:
    """vLLM packs a copy of each embedding table for matmuls, though most models only look rows up in the input's."""
    method = vocab_parallel_embedding.UnquantizedEmbeddingMethod
    pack = method.process_weights_after_loading

    def pack_when_needed(self: Any, layer: Any) -> None:
        def first_matmul(x: Any, weight: Any, bias: Any) -> Any:
            pack(self, layer)  # which replaces `cpu_linear`
            return layer.cpu_linear(x, weight, bias)

        if isinstance(layer, vocab_parallel_embedding.ParallelLMHead):
            pack(self, layer)
        else:
            layer.cpu_linear = first_matmul

    patch(method, "process_weights_after_loading", pack_when_needed, used_by=process_weights_after_loading)


@contextlib.contextmanager
def nixl_agent_without_spinning() -> Iterator[None]:
    """NIXL's progress thread spins a core unless it has a delay, for which its Python API has no option.

    vLLM also pins the worker to its last core when it makes the agent, which this undoes.
    """
    make_wrapper = nixl_utils.NixlWrapper.__init__
    bindings = make_wrapper.__globals__["nixlBind"]
    make_agent, cpus = bindings.nixlAgent, os.sched_getaffinity(0)

    def make_agent_with_delay(name: str, config: Any) -> Any:
        config.pthrDelay = _NIXL_PROGRESS_DELAY_MICROSECONDS
        return make_agent(name, config)

    with patched(bindings, "nixlAgent", make_agent_with_delay, used_by=make_wrapper):
        yield
    os.sched_setaffinity(0, cpus)


@contextlib.contextmanager
def kv_cache_in(buffer: mmap.mmap) -> Iterator[None]:
    """vLLM makes the cache with one `torch.zeros`, which takes all its memory at once. A new mapping takes none."""
    with _ZerosFrom(buffer) as mode:
        yield
    if not mode.was_used:
        refuse_this_vllm("does not allocate its KV cache with one torch.zeros")


class _ZerosFrom(TorchFunctionMode):
    def __init__(self, buffer: mmap.mmap) -> None:
        super().__init__()
        self._buffer = buffer
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and args == (len(self._buffer),):
            self.was_used = True
            return torch.frombuffer(self._buffer, dtype=kwargs["dtype"])
        return func(*args, **(kwargs or {}))


# Patches for the V1 model runner.


def keep_v1_requests_in(runner: Any, requests: dict[str, Any]) -> None:
    """The runner takes a new request to have no output yet, and has no hook between making its state and using it."""
    patch(runner, "requests", requests, used_by=runner._update_states)


def repair_v1_speculation_on_cpus() -> None:
    """One CPU kernel leaves each draft's temperature, top-k and top-p unwritten. Another fails without drafts."""
    from vllm.v1.sample import rejection_sampler

    cut = rejection_sampler.apply_top_k_top_p

    def expand(x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0) -> Any:
        counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)

    def cut_if_any(logits: Any, *limits: Any) -> Any:
        return cut(logits, *limits) if len(logits) else logits

    user = rejection_sampler.apply_sampling_constraints
    patch(rejection_sampler, "expand_batch_to_tokens", expand, used_by=user)
    patch(rejection_sampler, "apply_top_k_top_p", cut_if_any, used_by=user)
