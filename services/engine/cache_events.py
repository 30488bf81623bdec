"""Collects vLLM's KV events as changes to a set of block hashes."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, NullEventPublisher

from baton.v1.types_pb2 import CacheEvents


class CacheEventCollector(NullEventPublisher):
    """vLLM may store one hash in several blocks, so a hash is gone only with its last copy."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: Counter[int] = Counter()
        self._changed: set[int] = set()
        self._cleared = False

    def publish(self, events: Any) -> None:
        for event in events.events:
            if isinstance(event, AllBlocksCleared):
                self._copies.clear()
                self._cleared = True
            elif not event.group_idx:  # every group has the same hashes
                change = 1 if isinstance(event, BlockStored) else -1
                for block in event.block_hashes:
                    self._copies[block] += change
                    if self._copies[block] <= 0:
                        del self._copies[block]
                self._changed.update(event.block_hashes)

    def take(self) -> CacheEvents | None:
        if not (self._changed or self._cleared):
            return None
        stored = {block for block in self._changed if block in self._copies}
        events = CacheEvents(cleared=self._cleared, removed=self._changed - stored, stored=stored)
        self._changed, self._cleared = set(), False
        return events
