"""Fits the CPU workers of `baton up` into this machine's memory, by their number, their dtype and their caches' cap."""

import argparse
import functools
import itertools
import logging
from collections.abc import Sequence

from baton.cli import machine
from baton.cli.worker_spec import WorkerSpec
from baton.common.dtypes import WHY_FLOAT32, prefers_float32
from baton.common.errors import StartError
from baton.common.settings import ROLES

logger = logging.getLogger(__name__)


def fit_in_memory(
    choices: Sequence[list[WorkerSpec]], running: Sequence[WorkerSpec], args: argparse.Namespace
) -> list[WorkerSpec]:
    """Returns the first choice that fits. A worker is dropped before float32 is, since float32 gains more speed."""
    for may_widen, workers in itertools.product((True, False), choices):
        for worker in workers:
            worker.dtype = _dtype(worker, running, may_widen=may_widen)
        try:
            _cap_caches(workers, args, is_start=not running)
            break
        except StartError:
            if not may_widen and workers is choices[-1]:
                raise
    for name, dtype in {each.model.name: each.dtype for each in workers if _prefers_float32(each)}.items():
        why = WHY_FLOAT32 if dtype == "float32" else "which is slow on this CPU, as float32 would not fit"
        logger.info("%s runs in %s, %s", name, dtype, why)
    return workers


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


def _cap_caches(workers: Sequence[WorkerSpec], args: argparse.Namespace, *, is_start: bool) -> None:
    """After the start, the routers and the fork server have taken their memory already."""
    routers, fork_servers = (args.routers * args.processes, 1) if is_start else (0, 0)
    fixed = sum(worker.weight_bytes for worker in workers) // len(workers) + (args.kv_ram or 0)
    # Besides its ranks, a parallel worker has a process that schedules. The ranks are not forks.
    ranks = sum(worker.ranks for worker in workers if worker.ranks > 1)
    others, imports = routers + ranks, fork_servers + ranks
    room = machine.cache_room(machine.free_memory(), fixed, len(workers), others, imports, args.kv_cache_size)
    for worker in workers:
        worker.settings["kv_cache_cap"] = min(room, args.kv_cache_cap)
