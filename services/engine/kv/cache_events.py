"""Collects vLLM's KV events as changes to a set of block hashes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, NullEventPublisher

from baton.engine.platform.hooks import hook
from baton.v1.types_pb2 import CacheEvents


class BlockSet:
    """A hash counts while every group of layers has a copy: windows and recurrent states keep only some."""

    def __init__(self, groups: Iterable[int]) -> None:
        self._copies: dict[int, Counter[int]] = {group: Counter() for group in groups}
        self._changed: set[int] = set()
        self._cleared = False

    def change(self, group: int, blocks: Sequence[int], change: int) -> None:
        if (copies := self._copies.get(group)) is not None:
            for block in blocks:
                copies[block] += change
                if copies[block] <= 0:
                    del copies[block]
            self._changed.update(blocks)

    def clear(self) -> None:
        self._copies = {group: Counter() for group in self._copies}
        self._cleared = True

    def take(self) -> CacheEvents | None:
        if not (self._changed or self._cleared):
            return None
        stored = {block for block in self._changed if all(block in copies for copies in self._copies.values())}
        events = CacheEvents(cleared=self._cleared, removed=self._changed - stored, stored=stored)
        self._changed, self._cleared = set(), False
        return events


class CacheEventCollector(NullEventPublisher):
    def __init__(self, groups: Iterable[int]) -> None:
        super().__init__()
        self.blocks = BlockSet(groups)

    @hook
    def publish(self, events: Any) -> None:
        for event in events.events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
            else:
                self.blocks.change(
                    event.group_idx or 0, event.block_hashes, 1 if isinstance(event, BlockStored) else -1
                )
