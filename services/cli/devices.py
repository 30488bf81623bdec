"""How many workers `baton up` runs, and which GPUs or cores each of them gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from baton.cli import machine
from baton.cli.models import flag_value
from baton.cli.worker_spec import WorkerSpec
from baton.common.errors import NoRoom, StartError
from baton.common.processes import share
from baton.common.settings import Role

MEMORY_FLAG = "--gpu-memory-utilization"
VLLM_GPU_SHARE = 0.92  # its default --gpu-memory-utilization
_LEAST_BESIDE_WEIGHTS = 1 << 30  # for a worker's activations and cache
_SHARED_GPU_MEMORY = 0.85  # below vLLM's default, since each worker has a CUDA context too
# By default a context worker for every three GPUs that decode. `baton simulate` sizes the roles for real traffic.
_GPUS_FOR_EACH_THAT_PREFILLS = 4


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


def assign_cores(workers: Sequence[WorkerSpec], cores: Sequence[str]) -> None:
    for index, worker in enumerate(workers):
        worker.devices = share(cores, len(workers), max(worker.ranks, len(cores) // len(workers)))[index]


def assign_gpus(workers: Sequence[WorkerSpec], gpus: Sequence[str]) -> None:
    """The largest workers choose first, so that their GPUs are aligned neighbours. With too few GPUs, they share."""
    taken = 0
    for worker in sorted(workers, key=lambda worker: -worker.ranks):
        if worker.ranks > len(gpus):
            raise StartError(f"a worker's parallel sizes need {worker.ranks} GPUs, and {len(gpus)} are visible")
        worker.devices = [gpus[(taken + offset) % len(gpus)] for offset in range(worker.ranks)]
        taken += worker.ranks


def assign_beside(
    running: Sequence[WorkerSpec], new: Sequence[WorkerSpec], gpus: Sequence[str], *, may_take_turns: bool = False
) -> None:
    """The running workers keep their devices. New ones get those that are used least, and GPUs must be free.

    Workers that may take turns with the running ones need only keep clear of each other's GPUs.
    """
    taken = set() if may_take_turns else {device for worker in running for device in worker.devices}
    users = Counter(dict.fromkeys(gpus or machine.usable_cores(), 0))
    users.update(device for worker in running for device in worker.devices)
    for worker in new:
        wanted = worker.ranks if gpus else max(worker.ranks, len(users) // (len(running) + len(new)))
        worker.devices = sorted((each for each in users if not (gpus and each in taken)), key=users.__getitem__)[
            :wanted
        ]
        if gpus and len(worker.devices) < wanted:
            raise NoRoom(f"too few GPUs are free for {worker.name}, which needs {wanted}")
        taken.update(worker.devices)
        users.update(worker.devices)


def divide_shared_gpus(workers: Sequence[WorkerSpec], gpus: Sequence[str], total: str | None, folder: Path) -> None:
    """Workers on one GPU load in turn and divide `total`, the cluster's --gpu-memory-utilization.

    A role or a further model that sets that flag itself keeps its value. Models that do not fit on a GPU together take
    turns on it, so each of them has all of `total`.
    """
    users = {gpu: [worker for worker in workers if gpu in worker.devices] for gpu in gpus}
    sharing = [worker for worker in workers if any(len(users[gpu]) > 1 for gpu in worker.devices)]
    memory = machine.gpu_memory() if sharing else {}
    for worker in sharing:
        worker.settings["load_locks"] = tuple(str(folder / f"gpu-{gpus.index(gpu)}.lock") for gpu in worker.devices)
        if worker.model.is_first or not worker.model.option(MEMORY_FLAG):
            own = min(_memory_share(worker, users[gpu], total, memory.get(gpu)) for gpu in worker.devices)
            worker.flags.append(f"{MEMORY_FLAG}={own:.3f}")


def gpu_share(worker: WorkerSpec) -> float:
    """The share of each of its GPUs that the worker's engine may use."""
    chosen = flag_value([*worker.flags, *worker.model.role_flags[worker.role]], MEMORY_FLAG)
    return _as_share(chosen or worker.model.option(MEMORY_FLAG), VLLM_GPU_SHARE)


def _memory_share(worker: WorkerSpec, users: Sequence[WorkerSpec], total: str | None, memory: int | None) -> float:
    """A worker's share of one GPU: room for its weights, and an equal part of what is left."""
    whole = _as_share(total, _SHARED_GPU_MEMORY)
    weights = {each: each.weight_bytes // each.ranks for each in users}
    if memory and sum(weights.values()) + len(users) * _LEAST_BESIDE_WEIGHTS > whole * memory:
        weights = {each: size for each, size in weights.items() if each.model is worker.model}
    if not (memory and sum(weights.values()) < whole * memory):
        return whole / len(weights)
    return weights[worker] / memory + (whole - sum(weights.values()) / memory) / len(weights)


def _as_share(given: str | None, default: float) -> float:
    try:
        return float(given or default)
    except ValueError:
        raise StartError(f"{MEMORY_FLAG} must be a number, not {given!r}") from None
