"""How much of the cache needs memory. A static cache has it all, and a dynamic one gets it as blocks are first used."""

import math
from typing import Any


class CommittedBlocks:
    def __init__(self, scheduler: Any) -> None:
        layout = scheduler.layout
        self.is_dynamic: bool = scheduler.vllm_config.kv_transfer_config.get_from_extra_config("dynamic_cache", False)
        self._blocks = scheduler.kv_cache_manager.block_pool.blocks
        self._used = 1 if self.is_dynamic else len(self._blocks)  # the first is the null block
        self._of_a_step: int = math.ceil(
            layout.shape.room(scheduler.max_num_scheduled_tokens) / layout.tokens_per_block
        )

    @property
    def count(self) -> int:
        """The blocks that have been used, and as many as two steps could fill."""
        return min(self._used + 2 * self._of_a_step, len(self._blocks))

    def update(self) -> int:
        """Blocks that were never used are handed out in order, so the used ones are a prefix of the pool."""
        while self._used < len(self._blocks) and self._blocks[self._used].ref_cnt:
            self._used += 1
        return self.count
