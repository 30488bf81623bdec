"""Reads how a model's layers use vLLM's pool of blocks."""

from collections import Counter
from typing import Any

from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    CircularBufferSpec,
    FullAttentionSpec,
    MambaSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)

from baton.scheduling.cache_shape import CacheShape, Part


class CacheLayout:
    """Layers form groups, and each block of the pool serves one group.

    A token of cache is what one token takes in the groups that keep every token, or in all groups if none does.
    """

    def __init__(self, scheduler: Any) -> None:
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        groups = Counter((manager.block_size, *_limits(manager)) for manager in managers)
        growing = {group: count for group, count in groups.items() if not group[2]}
        self.tokens_per_block: float = 1 / sum(count / group[0] for group, count in (growing or groups).items())
        self.grows = bool(growing)
        self.cached_groups = [index for index, each in enumerate(managers) if each.kv_cache_spec.prefix_cacheable]
        parts = [Part()] if growing else []
        parts += [
            Part(count * self.tokens_per_block / size, least * size, most * size)
            for (size, least, most), count in groups.items()
            if most
        ]
        cached = [managers[index] for index in self.cached_groups]
        self.shape = CacheShape(scheduler.hash_block_size, tuple(parts), _hit_blocks(cached, scheduler.hash_block_size))

    def tokens(self, blocks: int) -> int:
        return round(blocks * self.tokens_per_block)


def keeps_every_token(cache_config: Any) -> bool:
    """Whether the leading blocks hold all of a prefix's state. With windows or recurrent layers they do not."""
    groups = cache_config.kv_cache_groups
    return len(groups) == 1 and type(groups[0].kv_cache_spec) in (FullAttentionSpec, MLAAttentionSpec)


def _limits(manager: Any) -> tuple[int, int]:
    """The least and most blocks that a decoding sequence holds in a group; 0 for no limit."""
    spec = manager.kv_cache_spec
    if isinstance(spec, MambaSpec):
        # A state that can be cached is written to a new block, so for a while there are two.
        return (1 + spec.num_speculative_blocks + (spec.mamba_cache_mode == "align"),) * 2
    if isinstance(spec, CircularBufferSpec):
        return 1, 1
    if isinstance(spec, SlidingWindowSpec | ChunkedLocalAttentionSpec):
        return 0, spec.max_admission_blocks_per_request(max_in_flight_tokens=1, max_model_len=1 << 62)
    return 0, 0


def _hit_blocks(managers: list[Any], hash_block_size: int) -> int:
    """Workers report the hashes that every group holds, so the group that keeps the fewest decides."""
    if any(manager.block_size != hash_block_size for manager in managers):
        return 1
    needs = [
        -(-(spec.sliding_window - 1) // hash_block_size) if isinstance(spec, SlidingWindowSpec) else 1
        for spec in (manager.kv_cache_spec for manager in managers if _limits(manager)[1])
    ]
    return min(needs, default=0)
