"""The KV connectors of an engine: NIXL's, and beside it the tiers' if there are any."""

from typing import Any

from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

from baton.common.settings import DEFAULT_KV_DISK_SIZE, WorkerSettings

_KV = "baton.engine.kv"


def transfer_config(settings: WorkerSettings, *, dynamic_cache: bool) -> KVTransferConfig:
    common = {
        "kv_buffer_device": current_platform.device_type,
        "kv_load_failure_policy": "fail",  # the router chooses where to recompute
    }
    config: dict[str, Any] = {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": f"{_KV}.connector",
        "kv_connector_extra_config": {"port": settings.kv_port}
        | ({"num_threads": 0} if current_platform.is_cpu() else {}),
    }
    if settings.has_tiers:
        connectors = [each | common | {"kv_role": "kv_both"} for each in (config, _tiers(settings))]
        config = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": connectors}}
    config["kv_connector_extra_config"]["dynamic_cache"] = dynamic_cache
    return KVTransferConfig(kv_role="kv_both", **config, **common)


def nixl_and_tiers(connector: Any) -> tuple[Any, Any]:
    """Returns the NIXL connector, and the tiers' connector or None."""
    nixl, tiers = getattr(connector, "sub_connectors", (connector, None))
    return nixl, tiers


def _tiers(settings: WorkerSettings) -> dict[str, Any]:
    disk = {
        "type": "DiskTier",
        "module_path": f"{_KV}.tiers.disk",
        "root_dir": settings.kv_disk,
        "most_bytes": settings.kv_disk_size or DEFAULT_KV_DISK_SIZE,
    }
    return {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": f"{_KV}.tiers.connector",
        "kv_connector_extra_config": {
            "spec_name": "RamTierSpec",
            "spec_module_path": f"{_KV}.tiers.ram",
            "cpu_bytes_to_use": 1,  # the spec sizes itself, by `ram_bytes`
            "ram_bytes": settings.kv_ram,
            "offload_prompt_only": False,  # an answer is part of the next turn's prompt
            "secondary_tiers": [disk] if settings.kv_disk else [],
        },
    }
