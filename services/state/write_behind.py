"""Writes to Redis in the background, so that no request waits for it."""

import asyncio
from collections.abc import Awaitable, Callable

from baton.state.store import RedisAway

_GATHER_SECONDS = 0.05  # the changes of this long share one write
_RETRY_SECONDS = 0.5


async def flush_when_dirty(dirty: asyncio.Event, flush: Callable[[], Awaitable[None]]) -> None:
    while await dirty.wait():
        await asyncio.sleep(_GATHER_SECONDS)
        dirty.clear()
        try:
            await flush()
        except RedisAway:
            await asyncio.sleep(_RETRY_SECONDS)
            dirty.set()
