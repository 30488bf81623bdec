"""Fits the CPU workers of `baton up` into this machine's memory, by their number, their dtype and their caches' cap."""

import argparse
import functools
import itertools
import logging
from collections.abc import Sequence

from baton.cli import machine
from baton.cli.models import flag_value
from baton.cli.worker_spec import WorkerSpec
from baton.common.dtypes import WHY_FLOAT32, prefers_float32
from baton.common.errors import NoRoom, StartError
from baton.common.settings import ROLES
from baton.common.sizes import parse_size

logger = logging.getLogger(__name__)

MEMORY = "memory"  # its name in a worker's needs


def fit_in_memory(
    choices: Sequence[list[WorkerSpec]], running: Sequence[WorkerSpec], args: argparse.Namespace, free: int
) -> list[WorkerSpec]:
    """Returns the first choice that fits. A worker is dropped before float32 is, since float32 gains more speed."""
    for may_widen, workers in itertools.product((True, False), choices):
        for worker in workers:
            worker.dtype = _dtype(worker, running, may_widen=may_widen)
        try:
            _cap_caches(workers, args, free, 0 if running else memory_beside_workers(args))
            break
        except NoRoom:
            if not may_widen and workers is choices[-1]:
                raise
    for name, dtype in {each.model.name: each.dtype for each in workers if _prefers_float32(each)}.items():
        why = WHY_FLOAT32 if dtype == "float32" else "which is slow on this CPU, as float32 would not fit"
        logger.info("%s runs in %s, %s", name, dtype, why)
    return workers


def memory_beside_workers(args: argparse.Namespace) -> int:
    """What the routers and the fork server take, from the start on."""
    return machine.process_bytes(args.routers * args.processes, imports=1)


def _dtype(worker: WorkerSpec, running: Sequence[WorkerSpec], *, may_widen: bool) -> str | None:
    """All workers of a model need the same dtype, so it is chosen here and not by each engine."""
    model = worker.model
    known = [*map(model.dtype, (worker.role, *ROLES)), *(each.dtype for each in running if each.model is model)]
    if any(known) or not _prefers_float32(worker):
        return next(filter(None, known), None)
    return "float32" if may_widen else worker.checkpoint.half_dtype


def _prefers_float32(worker: WorkerSpec) -> bool:
    options = (functools.partial(worker.model.option, role=role) for role in ROLES)
    return all(prefers_float32(worker.checkpoint.config, option) for option in options)


def _cap_caches(workers: Sequence[WorkerSpec], args: argparse.Namespace, free: int, of_others: int) -> None:
    fixed = {worker: _without_cache(worker, args) for worker in workers}
    caches = sum(worker.size for worker in workers)
    room = machine.cache_room(free, of_others + sum(fixed.values()), caches, args.kv_cache_size)
    for worker in workers:
        cap = worker.settings["kv_cache_cap"] = min(room, args.kv_cache_cap)
        size = _own_size(worker, "--kv-cache-size") or args.kv_cache_size
        worker.needs = {MEMORY: fixed[worker] + worker.size * (size or _own_size(worker, "--kv-cache-cap") or cap)}


def _without_cache(worker: WorkerSpec, args: argparse.Namespace) -> int:
    """Besides its ranks, a parallel worker has a process that schedules. The ranks are not forks."""
    ranks = worker.ranks if worker.ranks > worker.size else 0
    tier = _own_size(worker, "--kv-ram") or args.kv_ram or 0
    return worker.weight_bytes + worker.size * tier + machine.process_bytes(worker.size + ranks, imports=ranks)


def _own_size(worker: WorkerSpec, flag: str) -> int:
    """A size in the flags of the worker's model or role, or else 0."""
    try:
        return parse_size(flag_value([*worker.model.flags, *worker.model.role_flags[worker.role]], flag) or "0")
    except ValueError as error:
        raise StartError(f"{flag} of {worker.name}: {error}") from None
