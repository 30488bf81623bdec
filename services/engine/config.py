"""Builds a worker's vLLM engine, with Baton's classes at its plug-in points."""

import argparse
import logging
import os
import random
import secrets
from collections.abc import Callable

import psutil
from vllm.config import KVEventsConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import Executor

from baton.common.dtypes import WHY_FLOAT32, prefers_float32
from baton.common.errors import StartError
from baton.common.network import listen
from baton.common.processes import holding_locks, share
from baton.common.settings import WorkerSettings
from baton.engine import data_parallel, nodes
from baton.engine.core import BatonCore
from baton.engine.expert_flags import prepare_expert_flags
from baton.engine.kv.connector_config import transfer_config
from baton.engine.kv.identity import KvIdentity
from baton.engine.lock_step import Group
from baton.engine.platform.hooks import hooks_by_call, require_hooks
from baton.engine.platform.lending import CoreLending
from baton.engine.refusals import refuse_what_is_wrong
from baton.engine.stepping.calibration import calibrate, runs_model_in_this_thread
from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from baton.v1.engine_pb2 import EngineEvent
from baton.v1.types_pb2 import EngineInfo
from baton.vllm_forms.arguments import given_flags, is_given, parse_vllm_arguments

logger = logging.getLogger(__name__)

_ENGINE = "baton.engine"


def start_engine(settings: WorkerSettings, tell: Callable[[EngineEvent], None]) -> BatonCore:
    arguments = parse_vllm_arguments(settings)
    identity = KvIdentity(arguments, os.environ)
    config = engine_config(settings)
    pools = config.model_config.runner_type == "pooling"
    if config.parallel_config.nnodes_within_dp > 1:
        listen(settings.host, config.parallel_config.master_port).close()  # or only a rank's log would tell of it
        tell(EngineEvent(phase="meeting the other nodes", agreed=nodes.agreed_settings(settings, config)))
    # vLLM takes every fall in a GPU's free memory for its own use, so workers that share one load in turn.
    tell(EngineEvent(phase="waiting for its turn on a shared GPU"))
    with holding_locks(data_parallel.own_load_locks(settings, config)):
        group = None
        if config.parallel_config.data_parallel_size > 1:
            group = Group(settings, nodes.agreed_settings(settings, config), tell)
            group.configure(config.parallel_config)
        tell(EngineEvent(phase="loading and compiling the model"))
        core = BatonCore(
            config, Executor.get_class(config), identity, log_stats=not arguments.disable_log_stats, group=group
        )
        tell(EngineEvent(phase="calibrating"))
        calibrate(core, settings.calibration_dir, given_flags(settings))
    core.collective_rpc("reseed", args=(sampling_seed(settings, arguments.seed),))
    scheduler = core.scheduler
    if settings.core_table and settings.split_prefill == "auto" and runs_model_in_this_thread(config):
        scheduler.step_clock.lending = CoreLending(settings.core_table, scheduler.fit)
    plugins = () if pools else (scheduler.nixl, scheduler.tiers, scheduler.kv_event_publisher)
    require_hooks(
        [hooks_by_call(scheduler, *plugins), *core.collective_rpc("hooks")],
        () if pools else scheduler.hooks_not_needed(),
    )
    # From here on, vLLM's log lines take Baton's format, which may be JSON.
    vllm_logger = logging.getLogger("vllm")
    vllm_logger.handlers, vllm_logger.propagate = [], True
    return core


def run_headless(settings: WorkerSettings, tell: Callable[[EngineEvent], None]) -> None:
    config = engine_config(settings)
    tell(EngineEvent(phase="loading the model", agreed=nodes.agreed_settings(settings, config)))
    nodes.run_ranks(config, on_loaded=lambda: tell(EngineEvent(info=EngineInfo())))


def sampling_seed(settings: WorkerSettings, given: int) -> int:
    """Seeds the requests that bring no seed. With vLLM's one `--seed`, all workers would draw alike."""
    if is_given(given_flags(settings), "--seed") and settings.id:
        return random.Random(f"{given} {settings.id}").getrandbits(32)
    return secrets.randbits(32)


def engine_config(settings: WorkerSettings) -> VllmConfig:
    arguments = parse_vllm_arguments(settings)
    on_cpu = current_platform.is_cpu()
    prepare_expert_flags(arguments, settings, on_cpu=on_cpu)
    if on_cpu:
        _choose_dtype(arguments)
        arguments.block_size = arguments.block_size or CPU_BLOCK_SIZE
    dynamic = _size_cache(arguments, settings, on_cpu)
    if on_cpu and not any(flag.startswith(("--no-enforce-eager", "-O", "-cc")) for flag in settings.vllm_args):
        arguments.enforce_eager = True  # compiling takes minutes there, and gains little
    arguments.use_tqdm_on_load &= settings.log_level == "debug" or is_given(settings.vllm_args, "--use-tqdm-on-load")
    arguments.scheduling_policy = "fcfs"  # BatonScheduler orders that queue itself
    worker = "platform.cpu_worker.CpuWorker" if on_cpu else "model.worker.ContinuingWorker"
    arguments.worker_cls = f"{_ENGINE}.{worker}"
    arguments.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    arguments.kv_transfer_config = transfer_config(settings, dynamic_cache=dynamic)
    config = data_parallel.config_of_rank(settings, arguments, _create_config)
    kind = "Async" if config.scheduler_config.async_scheduling else ""
    if config.model_config.runner_type == "pooling":
        if settings.has_tiers:
            logger.info("--kv-ram and --kv-disk are for models that generate, so this worker has no tiers")
        config.kv_transfer_config = config.kv_events_config = None
        worker = "platform.cpu_worker.CpuPoolingWorker" if on_cpu else "model.worker.MixingWorker"
        config.parallel_config.worker_cls = f"{_ENGINE}.{worker}"
        config.scheduler_config.scheduler_cls = f"{_ENGINE}.stepping.pooling_scheduler.{kind}PoolingScheduler"
    else:
        config.scheduler_config.scheduler_cls = f"{_ENGINE}.stepping.scheduler.{kind}BatonScheduler"
        refuse_what_is_wrong(config, has_tiers=settings.has_tiers)
    if on_cpu and config.model_config.use_mla:
        config.compilation_config.custom_ops = ["none"]  # vLLM's eager CPU kernels give wrong answers with MLA
    if on_cpu and config.parallel_config.world_size > 1:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", _cores_by_rank(config.parallel_config.local_world_size))
    if config.parallel_config.nnodes_within_dp > 1:
        nodes.assign_devices(config.parallel_config)
    return config


def _create_config(arguments: argparse.Namespace) -> VllmConfig:
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _choose_dtype(arguments: argparse.Namespace) -> None:
    if arguments.dtype == "auto":
        config = get_hf_file_to_dict("config.json", arguments.hf_config_path or arguments.model, arguments.revision)
        if prefers_float32(config or {}, lambda flag: getattr(arguments, flag[2:].replace("-", "_"))):
            logger.info("Computing in float32, %s", WHY_FLOAT32)
            arguments.dtype = "float32"


def _cores_by_rank(ranks: int) -> str:
    """By default, vLLM wants a NUMA node for each rank."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    return "|".join(",".join(own) for own in share(cores, ranks))


def _size_cache(arguments: argparse.Namespace, settings: WorkerSettings, on_cpu: bool) -> bool:
    """Returns whether the cache is dynamic."""
    size = arguments.kv_cache_memory_bytes if settings.kv_cache_size is None else settings.kv_cache_size
    if size == 0 and not on_cpu:
        raise StartError("--kv-cache-size 0 is for CPUs: a GPU's cache is static. Give a size, or leave the flag out")
    dynamic = on_cpu and not size
    if dynamic:
        size = min(settings.kv_cache_cap, int(psutil.virtual_memory().available * 0.6))
        size //= arguments.tensor_parallel_size * arguments.pipeline_parallel_size  # vLLM's size is for each rank
    arguments.kv_cache_memory_bytes = size
    return dynamic
