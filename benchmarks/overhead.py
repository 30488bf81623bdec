"""`python -m benchmarks.overhead`: what one router process costs, beside vLLM's API layer over a no-op engine.

The server has the first core to itself. The clients, Redis and the scripted workers share the second.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import socket
import statistics
from collections.abc import AsyncIterator

import numpy as np
import uvloop

from baton.common.network import free_ports
from benchmarks.scripted import processes
from benchmarks.scripted.clients import Clients, Rates, chat, completion
from benchmarks.scripted.processes import Service
from harness.redis_server import RedisServer

PROMPT_TOKENS, STREAMS, OUTPUT_TOKENS = 100, 64, 200
ROUNDS, ENDLESS = 3, 100_000
LONG_STREAM = completion(PROMPT_TOKENS, ENDLESS)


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
    """The servers take turns, the peer first. Steps are short enough to keep a router's core busy."""
    print("| load | server | a second, median (range) | of the peer's | events for a token | its core's load |")
    print("|---|---|---|---|---|---|")
    for load_name, unit, count, request, step in (
        ("tokens of 256 streams", "tokens", 256, completion(PROMPT_TOKENS, 1000), 0.001),
        ("the same, chats with a stop string", "tokens", 256, chat(1000, stop="\x00 never"), 0.001),
        ("chats of 16 tokens", "requests", 64, chat(16), 0.002),
        ("completions of 2 tokens", "requests", 64, completion(PROMPT_TOKENS, 2), 0.002),
    ):
        samples: dict[str, list[Rates]] = {name: [] for name in servers}
        async with fleet(redis, step, *list(servers.values())[1:]):
            for _ in range(ROUNDS):
                for name, server in servers.items():
                    async with Clients(server).running(count, request) as load:
                        samples[name].append(await load.window())
        peer = statistics.median(getattr(each, unit) for each in next(iter(samples.values())))
        for name, own in samples.items():
            low, median, high = np.percentile([getattr(each, unit) for each in own], (0, 50, 100))
            events = statistics.median(each.events / each.tokens for each in own)
            cells = f"{median:,.0f} ({low:,.0f} to {high:,.0f}) | {median / peer:.2f} | {events:.2f}"
            print(f"| {load_name} | {name} | {cells} | {statistics.median(each.busy for each in own):.0%} |")


async def flat_cost(redis: str, router: Service) -> None:
    print("\n| streams | prompt tokens | output so far | router CPU for a token, µs |\n|---|---|---|---|")
    for streams, prompt, output in (
        (STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS),
        (STREAMS, 10 * PROMPT_TOKENS, OUTPUT_TOKENS),
        (STREAMS, PROMPT_TOKENS, 10 * OUTPUT_TOKENS),
        (10 * STREAMS, PROMPT_TOKENS, 0),
    ):
        request = completion(prompt, ENDLESS)
        async with fleet(redis, streams / 6000, router), Clients(router).running(streams, request) as load:
            async with asyncio.timeout(120):
                while load.events < streams * output:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            rates = await load.window()
            print(f"| {streams} | {prompt} | {load.events // streams} | {1e6 * rates.busy / rates.tokens:.0f} |")


async def slow_readers(redis: str, router: Service, count: int = 100) -> None:
    async with fleet(redis, 0.02, router), Clients(router).running(16, LONG_STREAM) as load:
        alone, data = (await load.window()).events, LONG_STREAM()[1]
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
            beside = (await load.window(30)).events
            print(f"\n{count} clients that read nothing for 30 s: {router.megabytes() - before:+.0f} MB,", end=" ")
            print(f"and the other streams at {beside / alone:.2f} of their rate.")


async def many_streams(redis: str, router: Service, count: int = 5000) -> None:
    async with fleet(redis, 0.5, router), Clients(router).running(count, LONG_STREAM) as load:
        tokens = (await load.window(10)).tokens
        print(f"\n{count:,} open streams at {tokens:,.0f} tokens/s: {router.megabytes():,.0f} MB resident.")


async def main(only_ratios: bool) -> None:
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {client_core})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    (port,), cpus = free_ports(1), [server_core]
    with (
        RedisServer() as redis,
        Service("no-op", ["benchmarks.scripted.noop_api", port], port, cpus) as peer,
        processes.router("auto", redis.url, cpus=cpus) as auto,
        contextlib.ExitStack() as stack,
    ):
        servers = {"vLLM's API layer": peer, "Baton": auto}
        if not only_ratios:
            always = processes.router("always", redis.url, "--disaggregate=always", cpus=cpus)
            servers["Baton, `always`"] = stack.enter_context(always)
        await peer.wait_for("/health")
        await throughput(redis.url, servers)
        if only_ratios:
            return
        await flat_cost(redis.url, auto)
        await slow_readers(redis.url, auto)
        await many_streams(redis.url, auto)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-ratios", action="store_true", help="only the first table, with Baton's defaults")
    uvloop.run(main(parser.parse_args().only_ratios))
