"""Which workers hold which prefix blocks."""

import bisect
from collections.abc import Iterable, Sequence


class PrefixIndex:
    """Maps a block's hash to a bit mask of its holders. Workers are named by small integer slots.

    A hash covers the block's whole prefix, adapter and salt. An entry goes with its last holder, so the size is
    bounded by the fleet's blocks.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._blocks: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def __contains__(self, block: int) -> bool:
        return block in self._holders

    def store(self, slot: int, hashes: Iterable[int]) -> None:
        bit, holders, blocks = 1 << slot, self._holders, self._blocks.setdefault(slot, set())
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit
            blocks.add(block)

    def remove(self, slot: int, hashes: Iterable[int]) -> None:
        bit, blocks = 1 << slot, self._blocks.get(slot, set())
        for block in blocks.intersection(hashes):
            blocks.remove(block)
            if others := self._holders[block] ^ bit:
                self._holders[block] = others
            else:
                del self._holders[block]

    def clear(self, slot: int) -> None:
        self.remove(slot, self._blocks.get(slot, ()))
        self._blocks.pop(slot, None)

    def holds(self, slot: int, block: int) -> bool:
        return block in self._blocks.get(slot, ())

    def match(self, hashes: Sequence[int], hit_blocks: int = 0) -> "Match":
        """With `hit_blocks`, a hit needs only that many blocks at its end, as with a window or a recurrent state."""
        if hit_blocks:
            return self._match_ends(hashes, hit_blocks)
        levels: list[tuple[int, int]] = []
        holders, mask, depth = self._holders, -1, 0
        for block in hashes:
            deeper = mask & holders.get(block, 0)
            if not deeper:
                break
            if depth and deeper != mask:
                levels.append((depth, mask))
            mask = deeper
            depth += 1
        if depth:
            levels.append((depth, mask))
        return Match(levels[::-1])

    def _match_ends(self, hashes: Sequence[int], hit_blocks: int) -> "Match":
        levels: list[tuple[int, int]] = []
        masks, seen = [self._holders.get(block, 0) for block in hashes], 0
        for depth in range(len(masks), 0, -1):
            if fresh := masks[depth - 1] & ~seen:
                for earlier in range(max(0, depth - hit_blocks), depth):
                    if not (fresh := fresh & masks[earlier]):
                        break
                else:
                    seen |= fresh
                    levels.append((depth, seen))
        return Match(levels)


class Match:
    """How many leading blocks of one prompt each worker holds."""

    def __init__(self, levels: Sequence[tuple[int, int]] = ()) -> None:
        self._levels = levels  # (blocks, mask of the workers with at least that many), deepest first

    @property
    def most_blocks(self) -> int:
        return self._levels[0][0] if self._levels else 0

    def blocks(self, slot: int) -> int:
        # Each level's mask contains the one before it.
        level = bisect.bisect_left(self._levels, 1, key=lambda level: level[1] >> slot & 1)
        return self._levels[level][0] if level < len(self._levels) else 0

    def best_slots(self, limit: int, start: int = 0) -> list[int]:
        """Up to `limit` holders, deepest first. Equals are taken in turn from the slot `start`."""
        slots: list[int] = []
        seen = 0
        for _, mask in self._levels:
            if len(slots) == limit:
                break
            fresh, seen = mask & ~seen, mask
            upper = fresh >> start << start
            for rest in (upper, fresh ^ upper):
                while rest and len(slots) < limit:
                    lowest = rest & -rest
                    slots.append(lowest.bit_length() - 1)
                    rest ^= lowest
        return slots
