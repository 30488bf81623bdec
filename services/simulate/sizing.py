"""How large a cache the traffic needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.simulate.workload import Workload

FACTORS = (2.0, 1.5, 1.15, 1.0)


@dataclass(frozen=True, slots=True)
class Need:
    """A cache of `cache_tokens` computes at most `factor` times the prompt tokens that an unbounded one does."""

    factor: float
    cache_tokens: int


def cache_needs(workload: Workload, factors: Sequence[float] = FACTORS) -> list[Need]:
    """Models a single LRU cache, in which a block is a hit if all blocks since its last use fit."""
    size, requests = workload.block_size, workload.requests
    last_user: dict[int, int] = {}
    owned = np.zeros(len(requests), np.int64)  # blocks by the request that used them last
    hits: list[tuple[int, int]] = []  # (blocks of room that they need, blocks)
    for position, request in enumerate(requests):
        usable, depth = (request.prompt_tokens - 1) // size, 0
        groups = [(user, len(list(run))) for user, run in itertools.groupby(map(last_user.get, request.blocks))]
        for user, count in groups:
            if user is not None and depth < usable:
                hits.append((int(owned[user:position].sum()), min(count, usable - depth)))
            depth += count
        for user, count in groups:
            if user is not None:
                owned[user] -= count
        owned[position] = len(request.blocks)
        last_user.update(dict.fromkeys(request.blocks, position))
    hits.sort(reverse=True)
    least = sum(request.prompt_tokens for request in requests) - size * sum(count for _, count in hits)
    lost = np.cumsum([size * count for _, count in hits])  # if the cache is too small for each hit, and those before
    rooms = [*(room for room, _ in hits), 0]
    return [Need(f, size * rooms[int(np.searchsorted(lost, (f - 1) * least, side="right"))]) for f in factors]
