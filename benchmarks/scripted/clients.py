"""Closed-loop clients that cost little, and the rates that they see."""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import aiohttp
import msgspec

from benchmarks.scripted.processes import Service

# Makes a path and a body, with a prompt that no cache holds.
Request = Callable[[], tuple[str, bytes]]


def completion(prompt_tokens: int, max_tokens: int) -> Request:
    def make() -> tuple[str, bytes]:
        prompt = [random.randrange(1000, 9000), *range(1000, 999 + prompt_tokens)]
        return "/v1/completions", msgspec.json.encode({"prompt": prompt, "max_tokens": max_tokens, "stream": True})

    return make


def chat(max_tokens: int, **fields: object) -> Request:
    def make() -> tuple[str, bytes]:
        messages = [{"role": "user", "content": f"{random.random()}{' word' * 50}"}]
        body = {"messages": messages, "max_tokens": max_tokens, "stream": True, **fields}
        return "/v1/chat/completions", msgspec.json.encode(body)

    return make


class Rates(NamedTuple):
    """For a second. A router that is behind merges a stream's tokens into one event, as `vllm serve` does."""

    tokens: float
    events: float
    requests: float
    busy: float  # the server's CPU seconds


class Clients:
    def __init__(self, server: Service) -> None:
        self.events = self.requests = self.started = 0
        self._server = server

    @contextlib.asynccontextmanager
    async def running(self, count: int, request: Request) -> AsyncIterator["Clients"]:
        self._session = aiohttp.ClientSession(
            self._server.url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=120),
            headers={"content-type": "application/json"},
        )
        async with self._session, asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._ask(request)) for _ in range(count)]
            async with asyncio.timeout(120):
                while self.started < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            await asyncio.sleep(1)
            yield self
            for task in tasks:
                task.cancel()
        await asyncio.sleep(0.5)  # the server's clean-up must not count against the next one

    async def window(self, seconds: float = 3) -> Rates:
        began, before = await self._totals()
        await asyncio.sleep(seconds)
        ended, after = await self._totals()
        return Rates(*((late - early) / (ended - began) for early, late in zip(before, after, strict=True)))

    async def _ask(self, request: Request) -> None:
        while True:
            path, body = request()
            async with self._session.post(path, data=body, raise_for_status=True) as reply:
                self.started += 1
                async for chunk in reply.content.iter_any():
                    if b'{"error"' in chunk:
                        raise RuntimeError(chunk.decode())
                    self.events += chunk.count(b"data: {")
            self.requests += 1

    async def _totals(self) -> tuple[float, Rates]:
        """The no-op engine has no counter, and never merges."""
        async with self._session.get("/metrics") as reply:
            counter = re.search(r"^baton_output_tokens_total (\S+)", await reply.text(), re.MULTILINE)
        tokens = float(counter[1]) if counter else self.events
        return time.monotonic(), Rates(tokens, self.events, self.requests, self._server.cpu_seconds())
