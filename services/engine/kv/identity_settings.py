"""Decides which of vLLM's flags and variables affect KV. Each one does, unless it is listed here.

A setting that only changes rounding, such as the choice of a kernel, is listed. The batch changes rounding too.
"""

import argparse
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from baton.common.environment import flag_name
from baton.vllm_forms.arguments import changed

_FLAGS_LEFT_OUT_FOR = {
    "the fingerprint has what they come to, whether they are given or not": (
        "model revision dtype kv_cache_dtype max_model_len quantization block_size attention_backend "
        "disable_hybrid_kv_cache_manager speculative_config spec_method spec_model spec_tokens"
    ),
    "it has the weights themselves, however they were read": (
        "load_format download_dir hf_token ignore_patterns model_loader_extra_config safetensors_load_strategy "
        "safetensors_prefetch_num_threads safetensors_prefetch_block_size max_parallel_loading_workers "
        "pt_load_map_location use_tqdm_on_load allow_deprecated_quantization"
    ),
    "they act before a request has tokens": (
        "served_model_name tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init allowed_local_media_path "
        "allowed_media_domains limit_mm_per_prompt interleave_mm_strings media_io_kwargs mm_processor_cache_gb "
        "mm_hasher_algorithm renderer_num_workers generation_config override_generation_config"
    ),
    "they act on logits": (
        "seed max_logprobs logprobs_mode use_fp64_gumbel logits_processors structured_outputs_config reasoning_config "
        "reasoning_parser reasoning_parser_plugin enable_batch_sharded_sampling stream_interval"
    ),
    "they say what runs when": (
        "max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs long_prefill_token_threshold "
        "long_prefill_token_threshold_adaptive enable_chunked_prefill disable_chunked_mm_input watermark "
        "scheduler_reserve_full_isl scheduling_policy async_scheduling"
    ),
    "they say how much is kept, and where": (
        "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override enable_prefix_caching skip_mm_profiling "
        "prefix_caching_hash_algo prefix_cache_retention_interval offload_backend cpu_offload_gb cpu_offload_params "
        "offload_group_size offload_num_in_group offload_prefetch_step offload_params enable_cumem_allocator"
    ),
    "a block's name has its adapter": (
        "enable_lora max_loras max_lora_rank max_cpu_loras fully_sharded_loras specialize_active_lora"
    ),
    "they spread the work, which NIXL and the tiers check for themselves": (
        "tensor_parallel_size pipeline_parallel_size decode_context_parallel_size dcp_comm_backend dcp_q_replicate "
        "distributed_executor_backend master_addr master_port nnodes node_rank distributed_timeout_seconds device_ids "
        "cpu_distributed_timeout_seconds numa_bind numa_bind_nodes numa_bind_cpus enable_expert_parallel "
        "enable_ep_weight_filter all2all_backend enable_eplb eplb_config expert_placement_strategy enable_dbo "
        "ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold disable_nccl_for_dp_synchronization "
        "disable_custom_all_reduce enable_shm_tensor_arena mm_encoder_tp_mode data_parallel_size "
        "data_parallel_size_local data_parallel_start_rank data_parallel_address data_parallel_rpc_port"
    ),
    "they choose kernels": (
        "enforce_eager compilation_config optimization_level performance_mode cudagraph_capture_sizes "
        "max_cudagraph_capture_size kernel_config ir_op_priority moe_backend linear_backend disable_cascade_attn "
        "enable_flashinfer_autotune mm_encoder_attn_backend"
    ),
    "they only observe": (
        "disable_log_stats enable_log_requests otlp_traces_endpoint show_hidden_metrics_for_version kv_cache_metrics "
        "kv_cache_metrics_sample custom_histogram_buckets enable_layerwise_nvtx_tracing enable_mfu_metrics "
        "jit_monitor_mode jit_monitor_verbose ray_workers_use_nsight fail_on_environ_validation log_level"
    ),
}
FLAGS_LEFT_OUT = {name for names in _FLAGS_LEFT_OUT_FOR.values() for name in names.split()}

# The fingerprint names the first two.
_SPECULATOR_FIELDS_LEFT_OUT = (
    "method",
    "model",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "draft_tensor_parallel_size",
    "enforce_eager",
)

# Patterns for the name after `VLLM_`. Kubernetes sets those of the first line for a Service named vllm or vllm-*.
_VARIABLES_LEFT_OUT = re.compile(
    "|".join(
        r"""
        (\w+_)?PORT(_\d+_\w+)? (\w+_)?SERVICE_(HOST|PORT\w*)
        \w+_HOST \w+_IP RPC_BASE_PATH NIC_SELECTION_VARS GPU_NIC_PCIE_MAPPING RAY_\w+ USE_RAY_\w+
        API_KEY USAGE_\w+ NO_USAGE_STATS DO_NOT_TRACK BUILD_\w+ IMAGE_TAG \w*TIMEOUT\w*
        CONFIGURE_LOGGING LOGGING_\w+ LOG_\w+ DEBUG_\w+ TRACE_FUNCTION PROCESS_NAME_PREFIX \w+_FOR_PROFILING
        CACHE_ROOT CONFIG_ROOT ASSETS_CACHE TUNED_CONFIG_FOLDER DISABLE_COMPILE_CACHE FLASHINFER_AUTOTUNE_\w+
        MEDIA_\w+ MAX_(AUDIO|IMAGE|MEDIA)_\w+ MAX_(N_SEQUENCES|COMPLETION_PROMPTS|STOP_STRINGS) XGRAMMAR_CACHE_MB
        ALLOW_RUNTIME_LORA_UPDATING ALLOW_LONG_MAX_MODEL_LEN SERVER_DEV_MODE ENABLE_RESPONSES_API_STORE
        TARGET_DEVICE WORKER_MULTIPROC_METHOD ENABLE_V1_MULTIPROCESSING USE_V2_MODEL_RUNNER USE_FLASHINFER_SAMPLER
        CPU_KVCACHE_SPACE CPU_OMP_THREADS_BIND CPU_NUM_OF_RESERVED_CPU MEMORY_PROFILER_\w+ PP_LAYER_PARTITION
        SKIP_P2P_CHECK DISABLE_PYNCCL NCCL_\w+ ALLREDUCE_\w+ ENABLE_CUDA_COMPATIBILITY CUDA_COMPATIBILITY_PATH
        """.split()  # noqa: SIM905
    )
)
_BATONS_DEFAULT = ("VLLM_SSM_CONV_STATE_LAYOUT", "DS")

# These make it another model. Workers that differ in them cannot continue each other's logs either.
ANSWER_FLAGS = (
    "hf_overrides",
    "hf_config_path",
    "model_class_overrides",
    "code_revision",
    "quantization_config",
    "kv_cache_dtype_skip_layers",
    "disable_sliding_window",
    "mm_processor_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "enable_tower_connector_lora",
    "lora_target_modules",
    "pooler_config",
    "logits_processors",
)


def kv_settings(arguments: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the given settings that affect KV. Defaults are left out, since vLLM's version decides them."""
    flags = [field.name for field in dataclasses.fields(AsyncEngineArgs) if field.name not in FLAGS_LEFT_OUT]
    return given_settings(arguments, flags) | {
        name: value
        for name, value in environment.items()
        if name.startswith("VLLM_") and not _VARIABLES_LEFT_OUT.fullmatch(name.removeprefix("VLLM_"))
        if (name, value) != _BATONS_DEFAULT
    }


def speculator_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """These settings matter only if the speculator keeps KV of its own."""
    given = arguments.speculative_config or {}
    return {name: value for name, value in given.items() if name not in _SPECULATOR_FIELDS_LEFT_OUT}


def answer_settings(arguments: argparse.Namespace) -> dict[str, str]:
    settings = given_settings(arguments, list(ANSWER_FLAGS))
    return settings | ({"--load-format": "dummy"} if arguments.load_format == "dummy" else {})


def given_settings(arguments: argparse.Namespace, names: list[str]) -> dict[str, str]:
    values = {flag_name(name): getattr(arguments, name) for name in changed(arguments, names)}
    return {
        flag: value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=_plain)
        for flag, value in values.items()
    }


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return sorted(value) if isinstance(value, set) else repr(value)
