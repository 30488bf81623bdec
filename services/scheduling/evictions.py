"""The blocks that the fleet has evicted lately, to tell when a larger cache would have saved work."""

import itertools
from collections.abc import Iterable, Sequence

_REMEMBERED_BLOCKS = 100_000


class Evictions:
    """Keeps two generations of hashes, and so at least the latest `_REMEMBERED_BLOCKS`."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, hashes: Iterable[int]) -> None:
        self._newer.update(hashes)
        if len(self._newer) >= _REMEMBERED_BLOCKS:
            self._older, self._newer = self._newer, set()

    def leading_blocks(self, hashes: Sequence[int]) -> int:
        return sum(1 for _ in itertools.takewhile(lambda block: block in self._newer or block in self._older, hashes))
