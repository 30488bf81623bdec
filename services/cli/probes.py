"""How `baton up` asks its routers for their state."""

import contextlib
from typing import Any

import aiohttp


async def probe(socket: str) -> dict[str, Any]:
    """Asks on the router's probe socket, since its HTTP port may require a client certificate."""
    timeout = aiohttp.ClientTimeout(total=5)
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket), timeout=timeout) as session:
            state: dict[str, Any] = await (await session.get("http://router/health")).json()
            return state
    return {"reason": "starting the router"}
