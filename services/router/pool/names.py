"""Decides which model or adapter a name refers to. Every router gives the same answer."""

import math
from collections.abc import Collection, Sequence

from baton.router.pool.pool import Pool


def model_names(pool: Pool) -> Collection[str]:
    """While a model's API layer loads, its names come from its workers' reports."""
    if pool.served:
        return pool.served.api.model_names
    return {
        *pool.reported_names,
        *(name for worker in pool.fleet.workers.values() for name in worker.report.model_names),
    }


def owners(pools: Sequence[Pool], name: str) -> list[Pool]:
    """Returns the pools that have this name, as a model or else as an adapter. Each version is one."""
    if models := [pool for pool in pools if name in model_names(pool)]:
        return models
    adapted = [pool for pool in pools if name in _adapter_names(pool)]
    if len(adapted) < 2:
        return adapted
    first = min(adapted, key=lambda pool: _claimed(pool, name))
    return [pool for pool in adapted if are_one_model(pool, first)]


def are_one_model(one: Pool, other: Pool) -> bool:
    if one.lineage and one.lineage == other.lineage:
        return True
    return not set(model_names(one)).isdisjoint(model_names(other))


def _adapter_names(pool: Pool) -> Collection[str]:
    if pool.served:
        return pool.served.adapters.loaded
    return {name for worker in pool.fleet.workers.values() for name in worker.report.adapter_names}


def _claimed(pool: Pool, adapter: str) -> float:
    """Returns when the pool took the name. Loading needs a free name, so one from --lora-modules counts as later."""
    return (pool.served and pool.served.adapters.loaded_at(adapter)) or math.inf
