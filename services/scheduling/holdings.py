"""Where the fleet has the KV of a prompt: in engines' caches, in tiers, or on its way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.scheduling.evictions import Evictions
from baton.scheduling.prefix_index import Match, PrefixIndex
from baton.scheduling.views import WorkerView


@dataclass(slots=True, eq=False)
class PendingBlocks:
    """Blocks that a prefill under way will leave in its worker's cache."""

    slot: int
    hashes: Sequence[int]
    has_ended: bool = False
    on_end: list[Callable[[], object]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Holdings:
    """Where the leading blocks of one prompt are."""

    cached: Match = field(default_factory=Match)
    stored: Match = field(default_factory=Match)
    pending: PendingBlocks | None = None
    pending_blocks: int = 0


class Directory:
    """Where every block in the fleet is. Its size is bounded by the fleet's blocks and the admitted prompts."""

    def __init__(self, cached: PrefixIndex | None = None) -> None:
        self.cached = PrefixIndex() if cached is None else cached
        self.stored = PrefixIndex()
        self.evictions = Evictions()
        self._pending: dict[int, PendingBlocks] = {}
        self._ended: dict[int, list[PendingBlocks]] = {}

    def look_up(self, hashes: Sequence[int], hit_blocks: int = 0) -> Holdings:
        cached, stored = self.cached.match(hashes, hit_blocks), self.stored.match(hashes, hit_blocks)
        pending, depth = None, max(cached.most_blocks, stored.most_blocks)
        while depth < len(hashes) and (deeper := self._pending.get(hashes[depth])):
            pending, depth = deeper, depth + 1
        return Holdings(cached, stored, pending, depth)

    def evicted_tokens(self, hashes: Sequence[int], block_size: int, tokens: int, known_tokens: int) -> int:
        """How many of a prompt's tokens after `known_tokens` the fleet once had, and has since evicted everywhere."""
        usable = hashes[known_tokens // block_size : (tokens - 1) // block_size]
        if not usable or usable[0] in self.cached or usable[0] in self.stored:
            return 0
        return self.evictions.leading_blocks(usable) * block_size

    def add_pending(self, worker: WorkerView, hashes: Sequence[int], known_tokens: int) -> PendingBlocks | None:
        """The blocks that the worker will compute after `known_tokens`, except those that are pending already."""
        fresh = [block for block in hashes[known_tokens // worker.block_size :] if block not in self._pending]
        if not (fresh and worker.can_pin):
            return None
        pending = PendingBlocks(worker.slot, fresh)
        self._pending.update(dict.fromkeys(pending.hashes, pending))
        return pending

    def end_pending(self, pending: PendingBlocks) -> None:
        """The blocks stay pending until `settle`, since they are in the cache before the worker reports them."""
        pending.has_ended = True
        self._ended.setdefault(pending.slot, []).append(pending)
        while pending.on_end:
            pending.on_end.pop(0)()

    def settle(self, slot: int) -> None:
        for pending in self._ended.pop(slot, ()):
            for block in pending.hashes:
                del self._pending[block]
