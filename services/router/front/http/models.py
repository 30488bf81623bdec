"""Which model a call is for."""

from typing import Any

from baton.common.errors import RequestError
from baton.router.pool.pool import Pool, Served
from baton.router.pool.pools import Pools
from baton.router.request.caller import Caller


def find_model(pools: Pools, name: Any, path: str, caller: Caller, *, must_exist: bool = False) -> tuple[Pool, Served]:
    """Without a name it is the first model that serves the path."""
    offered = pools.offered
    loaded = [(pool, pool.served) for pool in offered if pool.served]
    fitting = [(pool, served) for pool, served in loaded if served.api.serves(path)]
    is_named = isinstance(name, str) and bool(name)
    named = [
        (pool, each)
        for pool, each in loaded
        if is_named and (name in each.api.model_names or name in each.adapters.loaded)
    ]
    if not named and (is_named or not fitting):
        for pool in offered:
            if not pool.served and (pool.model == name or (pool.fleet.workers and not pool.problem)):
                raise RequestError(503, f"a worker's {pool.problem}" if pool.problem else "a model is still loading")
    if not fitting:
        raise RequestError(404, f"no model here serves {path[:200]}")
    if is_named and not named and must_exist:  # otherwise vLLM's handler says so
        raise RequestError(404, f"The model `{name[:256]}` does not exist.", param="model")
    # While one model replaces another under the same name, both have it.
    pool, served = max(named, key=lambda each: bool(each[0].available_workers)) if named else fitting[0]
    if not caller.may_use(*served.api.model_names, *[name] * is_named):
        raise RequestError(
            403, f"this key may not use the model {(name if is_named else pool.name)[:256]!r}", param="model"
        )
    if not served.api.serves(path):
        raise RequestError(400, f"the model {pool.name!r} does not serve {path[:200]}", param="model")
    if served.api.needs_tasks:
        raise RequestError(503, f"no worker of the model {pool.name!r} has started yet")
    return pool, served


async def model_cards(pools: Pools, caller: Caller) -> list[dict[str, Any]]:
    cards: dict[str, dict[str, Any]] = {}
    for api in filter(None, (pool.api for pool in pools.offered)):
        for card in await api.model_cards():
            if caller.may_use(*api.model_names, card["id"]):
                cards.setdefault(card["id"], card)
    return list(cards.values())
