"""A client that notes when each token came, and resumes if it has a key."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from harness.events import EventParser, token_ids

_RESUME_SECONDS = 60


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    last_event_id: str | None = None
    is_whole: bool = False
    error: object = None

    def longest_gap(self, since: float = 0.0, until: float = float("inf")) -> float:
        """Of the gaps that overlap that time."""
        gaps = itertools.pairwise(self.times)
        return max((end - start for start, end in gaps if end >= since and start <= until), default=0.0)


async def ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any], reply: Reply) -> None:
    """One attempt, with no retry."""
    await _read(session, url, body, reply, {})


async def ask_resumably(
    session: aiohttp.ClientSession, urls: list[str], body: dict[str, Any], reply: Reply, key: str
) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_RESUME_SECONDS):
            for url in itertools.cycle(urls):
                seen = {"Last-Event-ID": reply.last_event_id} if reply.last_event_id else {}
                await _read(session, url, body, reply, {"Idempotency-Key": key, **seen})
                if reply.is_whole:
                    return
                await asyncio.sleep(0.1)


async def _read(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], reply: Reply, headers: dict[str, str]
) -> None:
    parser, body = EventParser(), body | {"stream": True, "return_token_ids": True}
    try:
        async with session.post(f"{url}/v1/completions", json=body, headers=headers) as response:
            response.raise_for_status()
            async for line in response.content:
                if not (event := parser.take(line.decode().rstrip("\n"))):
                    continue
                if event.data and "error" in event.data:
                    reply.error = event.data["error"]
                    return
                reply.last_event_id, reply.is_whole = event.id, event.data is None
                if tokens := token_ids([event]):
                    reply.tokens += tokens
                    reply.times.append(time.monotonic())
    except (aiohttp.ClientError, TimeoutError) as error:
        reply.error = error
