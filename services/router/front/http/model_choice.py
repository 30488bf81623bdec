"""Finds the model that a call is for."""

import math
from collections.abc import Sequence
from typing import Any

from baton.common.errors import RequestError
from baton.router.pool.names import model_names, owners
from baton.router.pool.pool import Pool, Served
from baton.router.pool.pools import Pools
from baton.router.request.caller import Caller


def find_model(pools: Pools, name: Any, path: str, caller: Caller, *, must_exist: bool = False) -> tuple[Pool, Served]:
    """For a call that any version can answer."""
    versions = find_versions(pools, name, path, caller, must_exist=must_exist)
    pool = max(versions, key=lambda each: (bool(each.available_workers), each.is_proven))
    return pool, served_for(pool, path)


def find_versions(pools: Pools, name: Any, path: str, caller: Caller, *, must_exist: bool) -> list[Pool]:
    """Without a name, it takes the first model that serves the path and that the caller may use, with any adapter."""
    offered = pools.offered
    if not (isinstance(name, str) and name):
        return _default(offered, path, caller)
    if named := owners(offered, name):
        if allowed := [pool for pool in named if caller.may_use(*model_names(pool), name)]:
            return allowed
        raise RequestError(403, f"this key may not use the model {name[:256]!r}", param="model")
    if must_exist or path == "/tokenizer_info" or caller.models is not None or not _any_serves(offered, path):
        raise unknown_model(name)
    return _default(offered, path, caller)  # vLLM's handler refuses the name, unless it was told to take any


def served_for(pool: Pool, path: str) -> Served:
    if not ((served := pool.served) and pool.is_proven):
        raise not_served(pool)
    if not served.api.serves(path):
        raise RequestError(400, f"the model {pool.name!r} does not serve {path[:200]}", param="model")
    if served.api.needs_tasks:
        raise RequestError(503, f"no worker of the model {pool.name!r} has started yet")
    return served


def unknown_model(name: str) -> RequestError:
    return RequestError(404, f"The model `{name[:256]}` does not exist.", param="model")


def not_served(pool: Pool) -> RequestError:
    if pool.problem:
        return RequestError(503, f"a worker's {pool.problem}", retry_after=math.inf)
    return RequestError(503, "the model is still loading")


def default_adapter(pools: Pools, pool: Pool, caller: Caller) -> str | None:
    """Returns the adapter for a call without `model`, if its key may use adapters but not their base model."""
    if caller.models is None or caller.may_use(*model_names(pool)):
        return None
    return min(_adapters_of(caller, pool, pools.offered), default=None)


def _default(offered: Sequence[Pool], path: str, caller: Caller) -> list[Pool]:
    allowed = offered
    if caller.models is not None:
        allowed = [pool for pool in offered if caller.may_use(*model_names(pool))]
        allowed += [pool for pool in offered if _adapters_of(caller, pool, offered)]
    for pool in allowed:
        # Other routers may serve a model that is still loading here. This one will within seconds.
        if pool.served.api.serves(path) if pool.served else pool.engines and not pool.problem:
            others = (each for each in pool.siblings if each in allowed)
            return [pool, *(each for each in others if not each.api or each.api.serves(path))]
    if loading := [pool for pool in allowed if not pool.served and pool.fleet.workers and not pool.problem]:
        return loading[:1]
    if _any_serves(offered, path):
        raise RequestError(403, f"this key may use no model that serves {path[:200]}", param="model")
    raise RequestError(404, f"no model here serves {path[:200]}")


def _adapters_of(caller: Caller, pool: Pool, offered: Sequence[Pool]) -> list[str]:
    return [name for name in caller.models or () if name not in model_names(pool) and pool in owners(offered, name)]


def _any_serves(pools: Sequence[Pool], path: str) -> bool:
    return any(pool.api and pool.api.serves(path) for pool in pools)
