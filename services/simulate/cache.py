"""A prefix cache: an engine's, or a tier."""

from collections import OrderedDict
from collections.abc import Sequence

from baton.scheduling.prefix_index import PrefixIndex


class BlockCache:
    """Evicts the least recently used block, and reports each change to the index as KV events would."""

    def __init__(self, capacity_blocks: int, index: PrefixIndex, slot: int) -> None:
        self._capacity = capacity_blocks
        self._index = index
        self._slot = slot
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def leading_blocks(self, hashes: Sequence[int]) -> int:
        for count, block in enumerate(hashes):
            if block not in self._blocks:
                return count
        return len(hashes)

    def use(self, hashes: Sequence[int]) -> None:
        """Stores or refreshes the blocks. As in vLLM, the end of a prompt will be evicted before its start."""
        blocks, stored = self._blocks, []
        for block in reversed(hashes):
            if block in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = None
                stored.append(block)
        if stored:
            self._index.store(self._slot, stored)
            excess = len(blocks) - self._capacity
            self._index.remove(self._slot, [blocks.popitem(last=False)[0] for _ in range(excess)])
