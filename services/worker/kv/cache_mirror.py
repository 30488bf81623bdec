"""A copy of the engine's set of cached blocks, from which any router can catch up."""

import contextlib
from collections.abc import Iterator

from baton.v1.types_pb2 import CacheEvents


class CacheFeed:
    """The blocks that have changed since one router was last told."""

    def __init__(self, blocks: set[int]) -> None:
        self._blocks = blocks
        self._changed: set[int] | None = None  # None: send everything

    def note(self, events: CacheEvents) -> None:
        # A router that has fallen a whole cache behind starts afresh, which bounds this set.
        if events.cleared or (self._changed is not None and len(self._changed) > len(self._blocks) + 1024):
            self._changed = None
        if self._changed is not None:
            self._changed.update(events.removed, events.stored)

    def take(self) -> CacheEvents:
        changed, self._changed = self._changed, set()
        if changed is None:
            return CacheEvents(cleared=True, stored=self._blocks)
        return CacheEvents(removed=changed - self._blocks, stored=changed & self._blocks)


class CacheMirror:
    def __init__(self) -> None:
        self._blocks: set[int] = set()
        self._feeds: set[CacheFeed] = set()

    def apply(self, events: CacheEvents) -> None:
        if events.cleared:
            self._blocks.clear()
        self._blocks.difference_update(events.removed)
        self._blocks.update(events.stored)
        for feed in self._feeds:
            feed.note(events)

    @contextlib.contextmanager
    def feed(self) -> Iterator[CacheFeed]:
        feed = CacheFeed(self._blocks)
        self._feeds.add(feed)
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
