"""`python -m benchmarks.overhead`: what one router process costs, beside vLLM's API layer over a no-op engine.

The server has the first core to itself. The clients, Redis and the scripted workers share the second.
"""

import asyncio
import contextlib
import os
import random
import resource
import socket
import statistics
import time
from collections.abc import AsyncIterator

import aiohttp
import msgspec
import uvloop

from baton.common.network import free_ports
from benchmarks.scripted import processes
from benchmarks.scripted.processes import Service
from tests.support.redis_server import RedisServer

PROMPT_TOKENS, STREAMS, OUTPUT_TOKENS = 100, 64, 200
WINDOW_SECONDS, ROUNDS = 4, 3
ENDLESS = 100_000


def body(prompt_tokens: int, max_tokens: int) -> bytes:
    prompt = [random.randrange(1000, 9000), *range(1000, 999 + prompt_tokens)]
    return msgspec.json.encode({"prompt": prompt, "max_tokens": max_tokens, "stream": True})


class Clients:
    """Closed-loop clients. They count events, so tokens that a busy router has merged into one count once."""

    def __init__(self, server: Service) -> None:
        self.events = self.requests = self.started = 0
        self._server = server

    @contextlib.asynccontextmanager
    async def running(self, count: int, prompt_tokens: int, max_tokens: int) -> AsyncIterator["Clients"]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=120)
        headers = {"content-type": "application/json"}
        session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)
        async with session, asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._ask(session, prompt_tokens, max_tokens)) for _ in range(count)]
            async with asyncio.timeout(120):
                while self.started < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            await asyncio.sleep(1)
            yield self
            for task in tasks:
                task.cancel()

    async def _ask(self, session: aiohttp.ClientSession, prompt_tokens: int, max_tokens: int) -> None:
        while True:
            async with session.post(
                f"{self._server.url}/v1/completions", data=body(prompt_tokens, max_tokens)
            ) as reply:
                reply.raise_for_status()
                self.started += 1
                async for chunk in reply.content.iter_any():
                    if b'"error"' in chunk:
                        raise RuntimeError(chunk.decode())
                    self.events += chunk.count(b"data: {")
            self.requests += 1

    async def window(self, seconds: float = WINDOW_SECONDS) -> tuple[float, float, float]:
        """Events/s, requests/s, and the server's share of its core."""

        def totals() -> list[float]:
            return [self.events, self.requests, self._server.cpu_seconds(), time.monotonic()]

        before = totals()
        await asyncio.sleep(seconds)
        events, requests, cpu, elapsed = (after - earlier for after, earlier in zip(totals(), before, strict=True))
        return events / elapsed, requests / elapsed, cpu / elapsed


@contextlib.asynccontextmanager
async def fleet(redis: str, step_seconds: float, *routers: Service) -> AsyncIterator[None]:
    with (
        processes.worker("context-0", redis, step_seconds) as context,
        processes.worker("generation-0", redis, step_seconds) as generation,
    ):
        for router in routers:
            await router.wait_for_workers([context, generation])
        yield


async def throughput(redis: str, servers: dict[str, Service]) -> None:
    """The servers take turns. The step is short enough to offer more tokens than any of them can stream."""
    print("| server | unit | a second, median (range) | of the peer's | its core's load |\n|---|---|---|---|---|")
    for column, unit, clients, tokens, step in ((0, "tokens", 256, 1000, 0.012), (1, "requests", 64, 2, 0.002)):
        samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in servers}
        async with fleet(redis, step, *list(servers.values())[1:]):
            for _ in range(ROUNDS):
                for name, server in servers.items():
                    async with Clients(server).running(clients, PROMPT_TOKENS, tokens) as load:
                        samples[name].append(await load.window())
        rates = {name: [sample[column] for sample in own] for name, own in samples.items()}
        peer = statistics.median(next(iter(rates.values())))
        for name, own in rates.items():
            median, busy = statistics.median(own), statistics.median(sample[2] for sample in samples[name])
            spread = f"{min(own):,.0f} to {max(own):,.0f}"
            print(f"| {name} | {unit} | {median:,.0f} ({spread}) | {median / peer:.2f} | {busy:.0%} |")


async def flat_cost(redis: str, router: Service) -> None:
    print("\n| streams | prompt tokens | output so far | router CPU for a token, µs |\n|---|---|---|---|")
    for streams, prompt, output in (
        (STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS),
        (STREAMS, 10 * PROMPT_TOKENS, OUTPUT_TOKENS),
        (STREAMS, PROMPT_TOKENS, 10 * OUTPUT_TOKENS),
        (10 * STREAMS, PROMPT_TOKENS, 0),
    ):
        async with fleet(redis, streams / 6000, router), Clients(router).running(streams, prompt, ENDLESS) as load:
            async with asyncio.timeout(120):
                while load.events < streams * output:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            events, _, busy = await load.window()
            print(f"| {streams} | {prompt} | {load.events // streams} | {1e6 * busy / events:.0f} |")


async def slow_readers(redis: str, router: Service, count: int = 100) -> None:
    async with fleet(redis, 0.02, router), Clients(router).running(16, PROMPT_TOKENS, ENDLESS) as load:
        alone, data = (await load.window())[0], body(PROMPT_TOKENS, ENDLESS)
        head = (
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        )
        with contextlib.ExitStack() as stack:
            before = router.megabytes()
            for _ in range(count):
                reader = stack.enter_context(socket.socket())
                reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
                reader.connect(("127.0.0.1", int(router.url.rpartition(":")[2])))
                reader.sendall(head % len(data) + data)
            beside = (await load.window(30))[0]
            print(f"\n{count} clients that read nothing for 30 s: {router.megabytes() - before:+.0f} MB,", end=" ")
            print(f"and the other streams at {beside / alone:.2f} of their rate.")


async def many_streams(redis: str, router: Service, count: int = 5000) -> None:
    async with fleet(redis, 0.5, router), Clients(router).running(count, PROMPT_TOKENS, ENDLESS) as load:
        events, _, _ = await load.window(10)
        print(f"\n{count:,} open streams at {events:,.0f} tokens/s: {router.megabytes():,.0f} MB resident.")


async def main() -> None:
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {client_core})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    (port,), cpus = free_ports(1), [server_core]
    with (
        RedisServer() as redis,
        Service("no-op", ["benchmarks.scripted.noop_api", port], port, cpus) as peer,
        processes.router("auto", redis.url, cpus=cpus) as auto,
        processes.router("always", redis.url, "--disaggregate=always", cpus=cpus) as always,
    ):
        await peer.wait_for("/health")
        await throughput(redis.url, {"vLLM's API layer": peer, "Baton": auto, "Baton, `always`": always})
        await flat_cost(redis.url, auto)
        await slow_readers(redis.url, auto)
        await many_streams(redis.url, auto)


if __name__ == "__main__":
    uvloop.run(main())
