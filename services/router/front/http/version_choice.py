"""Chooses which version of its model a call gets."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Receive

from baton.common.errors import RequestError
from baton.common.service_tier import ServiceTier
from baton.router.pool.pool import Pool
from baton.router.pool.pools import Pools

_POLL_SECONDS = 0.05


async def choose_version(
    pools: Pools,
    versions: Callable[[], Sequence[Pool]],
    point: Callable[[], Awaitable[float]],
    tier: ServiceTier,
    receive: Receive,
) -> Pool:
    """Waits while none of the `versions` may take the call. Calls with the same `point` get the same version."""
    if (pool := await _choose(pools, versions(), point)) is not None:
        return pool
    settings = pools.settings
    if pools.held_calls(tier) >= settings.max_queued:
        raise RequestError(429, f"the queue is full: --max-queued is {settings.max_queued}", retry_after=1.0)
    held_for = versions()[0]
    held_for.held_calls[tier] += 1
    disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
    try:
        deadline = time.monotonic() + settings.queue_seconds
        while (pool := await _choose(pools, versions(), point)) is None:
            if pools.is_held(held_for):  # each step of the update has its own deadline, and it may take longer
                deadline = time.monotonic() + settings.queue_seconds
            elif time.monotonic() > deadline:
                raise RequestError(503, f"no version of the model was ready in {settings.queue_seconds:g} s")
            if (await asyncio.wait([disconnect], timeout=_POLL_SECONDS))[0]:
                raise RequestError(499, "the client went away")
        return pool
    finally:
        disconnect.cancel()
        held_for.held_calls[tier] -= 1


def _needs_a_worker_first(pool: Pool) -> bool:
    """Only a worker can say which routes a pooling model has."""
    return pool.is_awaited and not pool.problem and (pool.api is None or pool.api.needs_tasks)


async def _choose(pools: Pools, versions: Sequence[Pool], point: Callable[[], Awaitable[float]]) -> Pool | None:
    if not (versions[0].siblings or pools.is_updating(versions[0])):
        return None if _needs_a_worker_first(versions[0]) else versions[0]
    shares = pools.shares(versions)
    if len(shares) > 1:
        left = await point()
        # In the order of their names, so that a growing share only ever moves conversations one way.
        for pool in sorted(shares, key=lambda each: each.version):
            if (left := left - shares[pool]) < 0:
                return pool
    if shares:
        return next(iter(shares))
    allowed = [pool for pool in versions if pools.may_serve(pool)]
    if queues := [pool for pool in allowed if pool.is_proven and not _needs_a_worker_first(pool)]:
        # The call waits there for a worker, and longest in a pool that awaits one.
        return max(reversed(queues), key=lambda pool: pool.is_awaited)
    return allowed[-1] if allowed and all(pool.problem for pool in allowed) else None
