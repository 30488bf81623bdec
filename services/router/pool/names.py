"""Whose a name is, among a router's models and their adapters. Every router gives the same answer."""

import math
from collections.abc import Collection, Sequence

from baton.router.pool.pool import Pool


def model_names(pool: Pool) -> Collection[str]:
    """While a model loads, its workers tell them."""
    if pool.served:
        return pool.served.api.model_names
    return {pool.model, *(name for worker in pool.fleet.workers.values() for name in worker.report.model_names)}


def owners(pools: Sequence[Pool], name: str) -> list[Pool]:
    """A model comes before any adapter. There are several while one model replaces another under the same name."""
    if models := [pool for pool in pools if name in model_names(pool)]:
        return models
    adapted = [pool for pool in pools if name in _adapter_names(pool)]
    if len(adapted) < 2:
        return adapted
    first = min(adapted, key=lambda pool: _claimed(pool, name))
    return [pool for pool in adapted if are_one_model(pool, first)]


def are_one_model(one: Pool, other: Pool) -> bool:
    return not set(model_names(one)).isdisjoint(model_names(other))


def _adapter_names(pool: Pool) -> Collection[str]:
    if pool.served:
        return pool.served.adapters.loaded
    return {name for worker in pool.fleet.workers.values() for name in worker.report.adapter_names}


def _claimed(pool: Pool, adapter: str) -> float:
    """An adapter is loaded only under a free name, so one of --lora-modules with the same name has come later."""
    return (pool.served and pool.served.adapters.loaded_at(adapter)) or math.inf
