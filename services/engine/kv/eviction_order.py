"""vLLM's queue of free blocks, in an order that evicts the prefixes of flex work before any others."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock

# A prefix that has not been used for this long may make room for flex work. OpenAI and Anthropic keep theirs as long.
_RECENT_SECONDS = 300.0


class EvictionOrder:
    """A block is flex work's from when a flex request fills it until another request uses it."""

    def __init__(self, pool: Any) -> None:
        self.flex_in_use: set[int] = set()
        self._blocks: list[KVCacheBlock] = pool.blocks
        self._handed_out: set[int] = set()
        # The free blocks in their order of eviction. Those that hold a prefix are kept by id, with their last use.
        self._empty = pool.free_block_queue
        self._flex: OrderedDict[int, float] = OrderedDict()
        self._stale: OrderedDict[int, float] = OrderedDict()
        self._recent: OrderedDict[int, float] = OrderedDict()

    def spare_blocks(self, now: float) -> int:
        """How many blocks can be taken without evicting a prefix that others have used recently."""
        while self._recent and next(iter(self._recent.values())) < now - _RECENT_SECONDS:
            block_id, used_at = self._recent.popitem(last=False)
            self._stale[block_id] = used_at
        return self.num_free_blocks - len(self._recent)

    def begin_step(self) -> None:
        self._handed_out.clear()

    def note_use(self, block_ids: Iterable[int], *, is_flex: bool) -> None:
        """Call it after a step is scheduled, with the blocks that a request has gained in it."""
        if is_flex:
            self.flex_in_use.update(self._handed_out.intersection(block_ids))
        else:
            self.flex_in_use.difference_update(block_ids)

    # What vLLM's pool calls.

    @property
    def num_free_blocks(self) -> int:
        return int(self._empty.num_free_blocks) + len(self._flex) + len(self._stale) + len(self._recent)

    def popleft_n(self, n: int) -> list[KVCacheBlock]:
        blocks: list[KVCacheBlock] = self._empty.popleft_n(min(n, self._empty.num_free_blocks))
        while len(blocks) < n:
            blocks.append(self._blocks[(self._flex or self._stale or self._recent).popitem(last=False)[0]])
        self._handed_out.update(block.block_id for block in blocks)
        return blocks

    def remove(self, block: KVCacheBlock) -> None:
        if self._flex.pop(block.block_id, None) is not None:
            self.flex_in_use.add(block.block_id)
        elif self._recent.pop(block.block_id, None) is None and self._stale.pop(block.block_id, None) is None:
            self._empty.remove(block)

    def prepend_n(self, blocks: list[KVCacheBlock]) -> None:
        """Takes blocks that hold no prefix."""
        self.flex_in_use.difference_update(block.block_id for block in blocks)
        self._empty.prepend_n(blocks)

    def append_n(self, blocks: list[KVCacheBlock]) -> None:
        now = time.monotonic()
        for block in blocks:
            (self._flex if block.block_id in self.flex_in_use else self._recent)[block.block_id] = now
            self.flex_in_use.discard(block.block_id)
