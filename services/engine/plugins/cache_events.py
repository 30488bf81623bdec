"""Collects vLLM's KV events as changes to a set of block hashes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, NullEventPublisher

from baton.engine.hooks import hook
from baton.v1.types_pb2 import CacheEvents


class CacheEventCollector(NullEventPublisher):
    """A hash counts while every group of layers has a copy: windows and recurrent states keep only some."""

    def __init__(self, groups: Iterable[int]) -> None:
        super().__init__()
        self._copies: dict[int, Counter[int]] = {group: Counter() for group in groups}
        self._changed: set[int] = set()
        self._cleared = False

    @hook
    def publish(self, events: Any) -> None:
        for event in events.events:
            if isinstance(event, AllBlocksCleared):
                self._copies = {group: Counter() for group in self._copies}
                self._cleared = True
            elif (copies := self._copies.get(event.group_idx or 0)) is not None:
                change = 1 if isinstance(event, BlockStored) else -1
                for block in event.block_hashes:
                    copies[block] += change
                    if copies[block] <= 0:
                        del copies[block]
                self._changed.update(event.block_hashes)

    def take(self) -> CacheEvents | None:
        if not (self._changed or self._cleared):
            return None
        stored = {block for block in self._changed if all(block in copies for copies in self._copies.values())}
        events = CacheEvents(cleared=self._cleared, removed=self._changed - stored, stored=stored)
        self._changed, self._cleared = set(), False
        return events
