"""What an engine that has started tells the fleet about itself."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import compute_nixl_compatibility_hash
from vllm.platforms import current_platform

from baton.common.file_digests import Snapshot, digest_of
from baton.common.token_log import LOG_VERSION
from baton.common.weights import text_files
from baton.engine.core import BatonCore
from baton.engine.kv.identity import keeps_kv
from baton.v1.types_pb2 import CachePart, EngineInfo, Fingerprint
from baton.vllm_forms.arguments import model_fingerprint

# A pooling engine takes two steps' work. The rest of a batch waits in the router, where any worker can get it.
_POOLING_STEPS = 2


def describe(core: BatonCore, flags: Sequence[str]) -> EngineInfo:
    config, scheduler = core.vllm_config, core.scheduler
    cache, layout, parallel = scheduler.kv_cache_config, scheduler.layout, config.parallel_config
    block_bytes = cache.kv_cache_tensors[0].size * parallel.world_size / cache.num_blocks
    return EngineInfo(
        **_of_any_engine(core, flags),
        incarnation=config.kv_transfer_config.engine_id,
        fingerprint=_kv_fingerprint(core),
        kv_endpoint=scheduler.nixl.endpoint(),
        kv_total_tokens=layout.tokens(cache.num_blocks - 1),  # one block is null
        kv_bytes_per_token=round(block_bytes / layout.tokens_per_block),
        kv_dynamic=scheduler.committed_blocks.is_dynamic,
        max_streams=scheduler.max_num_active_reqs,
        kv_parts=[CachePart(**part._asdict()) for part in layout.shape.parts],
        kv_hit_blocks=layout.shape.hit_blocks,
        can_pin=scheduler.can_pin,
        no_transfers="NIXL cannot read across pipeline stages" if parallel.pipeline_parallel_size > 1 else "",
    )


def describe_pooler(core: BatonCore, flags: Sequence[str]) -> EngineInfo:
    return EngineInfo(
        **_of_any_engine(core, flags),
        incarnation=uuid.uuid4().hex,
        fingerprint=_log_fingerprint(core),
        kv_total_tokens=_POOLING_STEPS * core.scheduler.step_tokens,
        max_streams=_POOLING_STEPS * core.scheduler.max_num_active_reqs,
        pooling_tasks=core.get_supported_tasks(),
        no_transfers="a pooling model leaves no KV to pin",
    )


def _of_any_engine(core: BatonCore, flags: Sequence[str]) -> dict[str, Any]:
    config = core.vllm_config
    return {
        "lock_step_id": core.group and core.group.id,
        "log_version": LOG_VERSION,
        "device": current_platform.device_type,
        "machine": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "flags": flags,
        "text_files": digest_of(Snapshot(text_files(Path(config.model_config.tokenizer))).digests),
        "max_lora_rank": config.lora_config and config.lora_config.max_lora_rank,
    }


def _log_fingerprint(core: BatonCore) -> Fingerprint:
    config, model = core.vllm_config, core.vllm_config.model_config
    fingerprint = model_fingerprint(model)
    fingerprint.MergeFrom(core.loaded)
    fingerprint.dtype = str(model.dtype).removeprefix("torch.")
    fingerprint.kv_dtype = config.cache_config.cache_dtype
    fingerprint.quantization = model.quantization or ""
    return fingerprint


def _kv_fingerprint(core: BatonCore) -> Fingerprint:
    config = core.vllm_config
    fingerprint, speculation = _log_fingerprint(core), config.speculative_config
    fingerprint.kv_layout = config.cache_config.kv_cache_layout
    fingerprint.block_size = core.scheduler.hash_block_size
    fingerprint.attention_backend = core.collective_rpc("attention_backend")[0]
    if speculation and keeps_kv(speculation):
        fingerprint.speculator = f"{speculation.method} {speculation.draft_model_config.model}"
    fingerprint.hybrid_manager = not config.scheduler_config.disable_hybrid_kv_cache_manager
    fingerprint.connector_hash = compute_nixl_compatibility_hash(config, fingerprint.attention_backend)
    return fingerprint
