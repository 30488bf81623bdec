"""Builds a worker's vLLM engine, with Baton's classes at its plug-in points."""

import argparse
import logging

import psutil
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.engine.arguments import model_fingerprint, parse_vllm_arguments
from baton.v1.types_pb2 import EngineInfo

# The worker's own leases decide when held blocks go, so the connector's must never run out first.
_ENDLESS_LEASE_SECONDS = 10**8


def build_engine(settings: WorkerSettings) -> EngineCore:
    arguments = parse_vllm_arguments(settings)
    on_cpu = current_platform.is_cpu()
    dynamic = _size_cache(arguments, settings, on_cpu)
    if on_cpu and not any(flag.startswith(("--no-enforce-eager", "-O", "-cc")) for flag in settings.vllm_args):
        arguments.enforce_eager = True  # compiling takes minutes there, for a tenth more speed
    arguments.use_tqdm_on_load = settings.log_level == "debug"
    arguments.scheduling_policy = "fcfs"  # the scheduler orders that queue itself, by priority too
    arguments.worker_cls = "baton.engine." + ("cpu_worker.CpuWorker" if on_cpu else "model_worker.ContinuingWorker")
    arguments.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    arguments.kv_transfer_config = KVTransferConfig(
        kv_connector="NixlConnector",
        kv_connector_module_path="baton.engine.connector",
        kv_role="kv_both",
        kv_buffer_device=current_platform.device_type,
        kv_load_failure_policy="fail",  # the router chooses where to recompute
        kv_connector_extra_config={
            "kv_lease_duration": _ENDLESS_LEASE_SECONDS,
            "dynamic_cache": dynamic,
            **({"num_threads": 0} if on_cpu else {}),
        },
    )
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    scheduler = "AsyncBatonScheduler" if config.scheduler_config.async_scheduling else "BatonScheduler"
    config.scheduler_config.scheduler_cls = f"baton.engine.scheduler.{scheduler}"
    core = EngineCore(config, Executor.get_class(config), log_stats=True)
    # From here on its lines take Baton's format, which may be JSON.
    vllm_logger = logging.getLogger("vllm")
    vllm_logger.handlers, vllm_logger.propagate = [], True
    return core


def _size_cache(arguments: argparse.Namespace, settings: WorkerSettings, on_cpu: bool) -> bool:
    """Returns whether the cache is dynamic."""
    size = arguments.kv_cache_memory_bytes if settings.kv_cache_size is None else settings.kv_cache_size
    if size == 0 and not on_cpu:
        raise StartError("--kv-cache-size 0 is for CPUs: a GPU's cache is static. Give a size, or leave the flag out")
    dynamic = on_cpu and not size
    if dynamic:
        size = min(settings.kv_cache_cap, int(psutil.virtual_memory().available * 0.6))
    arguments.kv_cache_memory_bytes = size
    return dynamic


def describe(core: EngineCore) -> EngineInfo:
    config, scheduler = core.vllm_config, core.scheduler
    model, cache = config.model_config, scheduler.kv_cache_config
    fingerprint = model_fingerprint(model)
    fingerprint.revision = getattr(model.hf_config, "_commit_hash", None) or model.revision or ""
    fingerprint.dtype = str(model.dtype).removeprefix("torch.")
    fingerprint.kv_dtype = config.cache_config.cache_dtype
    fingerprint.kv_layout = config.cache_config.kv_cache_layout
    fingerprint.block_size = scheduler.hash_block_size
    fingerprint.quantization = model.quantization or ""
    total_tokens = (cache.num_blocks - 1) * scheduler.block_size // len(cache.kv_cache_groups)  # one block is null
    total_bytes = cache.kv_cache_tensors[0].size * config.parallel_config.world_size
    return EngineInfo(
        incarnation=config.kv_transfer_config.engine_id,
        fingerprint=fingerprint,
        kv_endpoint=scheduler.connector.endpoint(),
        kv_total_tokens=total_tokens,
        kv_bytes_per_token=total_bytes * len(cache.kv_cache_groups) // (cache.num_blocks * scheduler.block_size),
        kv_dynamic=config.kv_transfer_config.get_from_extra_config("dynamic_cache", False),
        max_streams=scheduler.max_num_active_reqs,
    )
