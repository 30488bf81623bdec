"""How many workers `baton up` runs, and which GPUs each of them gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.common.errors import StartError
from baton.common.settings import Role

ROLES: tuple[Role, Role] = ("context", "generation")
# By default a context worker for every three GPUs that decode. `baton simulate` sizes the roles for real traffic.
_GPUS_FOR_EACH_THAT_PREFILLS = 4


@dataclass(frozen=True)
class Seat:
    gpus: Sequence[str]
    tenants: int  # workers on the fullest of its GPUs


def worker_counts(
    gpus: int, asked: Mapping[Role, int | None], ranks: Mapping[Role, int], *, needs_context: bool
) -> dict[Role, int]:
    """A count that is left out takes the GPUs that remain, and is at least 1.

    Any worker can prefill, so unless `needs_context` there is no context worker rather than one that shares a GPU.
    """

    def fitting(role: Role, free: int, least: int = 1) -> int:
        count = asked[role]
        return max(least, free // ranks[role]) if count is None else count

    context = fitting("context", gpus // _GPUS_FOR_EACH_THAT_PREFILLS)
    generation = fitting("generation", gpus - context * ranks["context"])
    context = fitting("context", gpus - generation * ranks["generation"], int(needs_context or not generation))
    return {"context": context, "generation": generation if context else fitting("generation", gpus)}


def seats(gpus: Sequence[str], ranks: Sequence[int]) -> list[Seat]:
    """One for each worker, given its ranks. The largest choose first, so that their GPUs are aligned neighbours."""
    if max(ranks) > len(gpus):
        raise StartError(
            f"a worker's tensor and pipeline parallel sizes need {max(ranks)} GPUs, and {len(gpus)} are visible"
        )
    own: dict[int, list[str]] = {}
    taken = 0
    for worker in sorted(range(len(ranks)), key=lambda worker: -ranks[worker]):
        own[worker] = [gpus[(taken + offset) % len(gpus)] for offset in range(ranks[worker])]
        taken += ranks[worker]
    tenants = Counter(gpu for each in own.values() for gpu in each)
    return [Seat(own[worker], max(tenants[gpu] for gpu in own[worker])) for worker in range(len(ranks))]


def memory_shares(whole: float, weights: Sequence[int], memory: int | None) -> list[float]:
    """Of one GPU, for each worker on it: room for its weights, and an equal part of what is left of `whole`."""
    needs = [each / memory if memory and sum(weights) < whole * memory else 0 for each in weights]
    return [need + (whole - sum(needs)) / len(needs) for need in needs]
