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
    """Without a name, it takes the first model that serves the path and that the caller may use, with any adapter."""
    offered = pools.offered
    if not (isinstance(name, str) and name):
        pool = _default(offered, path, caller)
    elif named := owners(offered, name):
        pool = max(named, key=_readiness)
        if not caller.may_use(*model_names(pool), name):
            raise RequestError(403, f"this key may not use the model {name[:256]!r}", param="model")
    elif must_exist or path == "/tokenizer_info" or caller.models is not None or not _any_serves(offered, path):
        raise unknown_model(name)
    else:  # vLLM's handler refuses the name, unless it was told to take any
        pool = next(pool for pool in offered if _any_serves([pool], path))
    if not (served := pool.served):
        raise not_served(pool)
    if not served.api.serves(path):
        raise RequestError(400, f"the model {pool.name!r} does not serve {path[:200]}", param="model")
    if served.api.needs_tasks:
        raise RequestError(503, f"no worker of the model {pool.name!r} has started yet")
    return pool, served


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


def _default(offered: Sequence[Pool], path: str, caller: Caller) -> Pool:
    allowed = offered
    if caller.models is not None:
        allowed = [pool for pool in offered if caller.may_use(*model_names(pool))]
        allowed += [pool for pool in offered if _adapters_of(caller, pool, offered)]
    for pool in allowed:
        if pool.served and pool.served.api.serves(path):
            return pool if len(offered) == 1 else max(_versions(pool, allowed, path), key=_readiness)
        # Other routers may serve it already. This one will within seconds.
        if not pool.served and pool.engines and not pool.problem:
            return pool
    if loading := [pool for pool in allowed if not pool.served and pool.fleet.workers and not pool.problem]:
        return loading[0]
    if _any_serves(offered, path):
        raise RequestError(403, f"this key may use no model that serves {path[:200]}", param="model")
    raise RequestError(404, f"no model here serves {path[:200]}")


def _versions(pool: Pool, among: Sequence[Pool], path: str) -> list[Pool]:
    return [each for each in among if each.name == pool.name and _any_serves([each], path)]


def _readiness(pool: Pool) -> tuple[bool, bool]:
    """Ranks the pools that have the same name while one model replaces another."""
    return bool(pool.available_workers), bool(pool.served)


def _adapters_of(caller: Caller, pool: Pool, offered: Sequence[Pool]) -> list[str]:
    return [name for name in caller.models or () if name not in model_names(pool) and pool in owners(offered, name)]


def _any_serves(pools: Sequence[Pool], path: str) -> bool:
    return any(pool.api and pool.api.serves(path) for pool in pools)
