"""What differs in an engine whose ranks lie on several nodes."""

import multiprocessing.connection
from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from baton.common.errors import StartError
from baton.common.file_digests import digest_of
from baton.common.settings import WorkerSettings
from baton.common.versions import versions
from baton.engine.core import lift_adapter_bound
from baton.engine.kv.identity_settings import given_settings
from baton.vllm_forms.arguments import parse_vllm_arguments

_FLAGS_OF_ONE_NODE = {
    *("node_rank", "headless", "master_addr", "device_ids", "download_dir", "hf_token"),
    *("data_parallel_start_rank", "data_parallel_size_local", "data_parallel_address"),
    *("numa_bind", "numa_bind_nodes", "numa_bind_cpus"),
}


def agreed_settings(settings: WorkerSettings, config: Any) -> dict[str, str]:
    """What all nodes must have in common, as digests. vLLM checks none of it, and would hang or mix two models."""
    arguments, model = parse_vllm_arguments(settings), config.model_config
    given = given_settings(arguments, [name for name in vars(arguments) if name not in _FLAGS_OF_ONE_NODE])
    found = {
        "--dtype": model.dtype,
        "--revision": getattr(model.revision, "resolved", None),
        "--kv-cache-size": settings.kv_cache_size,
        "their versions of Baton or vLLM": versions(),
    }
    return {name: digest_of(str(value)) for name, value in (given | found).items()}


def assign_devices(parallel: Any) -> None:
    """vLLM tells which ranks share a node by the number of its devices, so it must see only those that it uses."""
    wanted = parallel.local_world_size
    if current_platform.is_cpu():
        devices = list(range(wanted))
    else:
        visible = map(current_platform.device_id_to_physical_device_id, range(current_platform.device_count()))
        devices = parallel.assigned_physical_gpu_ids or list(visible)
    if len(devices) < wanted:
        raise StartError(f"each of --nnodes {parallel.nnodes} needs {wanted} GPUs, and this node has {len(devices)}")
    parallel.assigned_physical_gpu_ids = devices[:wanted]


def run_ranks(config: Any, on_loaded: Callable[[], None]) -> None:
    """Returns when a rank has died. The ranks take their steps from the first node's engine."""
    lift_adapter_bound(config)
    executor = MultiprocExecutor(config, monitor_workers=False)
    on_loaded()
    multiprocessing.connection.wait([rank.proc.sentinel for rank in executor.workers])
