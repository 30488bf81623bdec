"""Makes the config of a whole data-parallel group that of one rank, as vLLM's own launcher does."""

import argparse
from collections.abc import Callable, Sequence

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from baton.common.errors import StartError
from baton.common.settings import WorkerSettings


def config_of_rank(
    settings: WorkerSettings, arguments: argparse.Namespace, create: Callable[[argparse.Namespace], VllmConfig]
) -> VllmConfig:
    """Afterwards `data_parallel_size` is above 1 only where the ranks must step together."""
    if not (place := settings.data_parallel):
        config = create(arguments)
        if config.parallel_config.data_parallel_size > 1:
            raise StartError("VLLM_DP_SIZE is for vLLM's offline programs: give --data-parallel-size instead")
        return config
    if (backend := arguments.distributed_executor_backend) not in (None, "mp", "uni"):
        raise StartError(f"--distributed-executor-backend {backend} does not work with --data-parallel-size")
    # Each rank lies on one node, and `lock_step.Group` brings them together.
    arguments.nnodes, arguments.node_rank = 1, 0
    arguments.data_parallel_size_local = arguments.data_parallel_start_rank = None
    config = create(arguments)
    parallel, on_cpu, has_experts = config.parallel_config, current_platform.is_cpu(), config.model_config.is_moe
    if has_experts and config.model_config.runner_type == "pooling":
        raise StartError("--data-parallel-size is not for a mixture of experts that pools: run more workers instead")
    if not on_cpu:
        wanted = place.local_size * parallel.world_size
        found = len(parallel.assigned_physical_gpu_ids or ()) or current_platform.device_count()
        if found < wanted:  # or only the log of a rank that fails would tell
            raise StartError(f"this node's {place.local_size} data-parallel ranks need {wanted} GPUs, and have {found}")
    parallel.data_parallel_rank = parallel.data_parallel_index = place.rank
    parallel.data_parallel_size_local = place.local_size
    parallel.data_parallel_rank_local = 0 if on_cpu else place.local_rank  # a CPU rank sees only its own cores
    if not has_experts:
        parallel.reconfigure_for_independent_dp_rank()
    if parallel.world_size == 1 and (on_cpu or not has_experts) and not arguments.distributed_executor_backend:
        parallel.distributed_executor_backend = "uni"  # as for any other worker with one device
    return config


def own_load_locks(settings: WorkerSettings, config: VllmConfig) -> Sequence[str]:
    """Ranks that step together also load together, so the first of a node holds the locks for all."""
    place = settings.data_parallel
    return () if place and place.local_rank and config.parallel_config.data_parallel_size > 1 else settings.load_locks
