"""Scripted requests under kills, freezes, drains and Redis restarts. Exits with 1 if any is lost or wrong.

Requests without a key go to a router that stays up, and are never retried. Every fifth has a key, and starts on a
router that gets killed. Every second one is a later turn, whose history is fetched or restored.
Redis keeps an append-only file, as the token logs would otherwise go with it.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import time
from collections import Counter

import aiohttp
import uvloop

from benchmarks.chaos.client import Reply, ask, ask_resumably
from benchmarks.scripted import processes
from benchmarks.scripted.processes import Service
from harness.redis_server import RedisServer
from harness.scripted import expected_tokens

WORKERS = ("context-0", "context-1", "generation-0", "generation-1")
FLAGS = ("--hang-seconds=1",)
WORKER_FLAGS = (*FLAGS, "--lease-seconds=2", "--kv-ram=1")
STEP_SECONDS, OUTPUT_TOKENS, FREEZE_SECONDS = 0.02, 24, 1.5
FAULTS = ("kill",) * 5 + ("freeze",) * 2 + ("redis restart",) * 2 + ("drain",)
ROUTER_KILL_EVERY = 30
LENGTHS, LONGEST_PROMPT = (40, 40, 250), 300
HELD = ("running", "waiting", "held_handles", "reserved_streams", "kv_used_bytes")


class Chaos:
    def __init__(self, stack: contextlib.ExitStack, seed: int, disaggregate: str) -> None:
        self.rng = random.Random(seed)
        self.redis = stack.enter_context(RedisServer("appendonly yes"))
        self.steady, self.doomed = (
            stack.enter_context(processes.router(name, self.redis.url, f"--disaggregate={disaggregate}", *FLAGS))
            for name in ("steady", "doomed")
        )
        self.workers = [
            stack.enter_context(processes.worker(name, self.redis.url, STEP_SECONDS, *WORKER_FLAGS)) for name in WORKERS
        ]
        self.faults: list[tuple[str, float]] = []
        self.megabytes: list[float] = []

    async def cause_faults(self) -> None:
        for number in itertools.count(1):
            await asyncio.sleep(self.rng.uniform(0.2, 0.6))
            fault = "router kill" if number % ROUTER_KILL_EVERY == 0 else self.rng.choice(FAULTS)
            self.faults.append((fault, time.monotonic()))
            await self._cause(fault, self.rng.choice(self.workers))
            await self.steady.wait_for_workers(self.workers)
            self.megabytes.append(self.steady.megabytes())

    async def _cause(self, fault: str, worker: Service) -> None:
        if fault == "freeze":
            worker.process.suspend()
            try:
                await asyncio.sleep(FREEZE_SECONDS)
            finally:
                worker.process.resume()
            return
        victim = {"redis restart": self.redis, "router kill": self.doomed}.get(fault, worker)
        try:
            if fault == "drain":
                worker.process.terminate()
                await asyncio.to_thread(worker.process.wait, 30)
            victim.kill()
            await asyncio.sleep(0.2)
        finally:  # the run may end in the middle of a fault
            victim.kill()
            victim.start()

    async def offer(self, count: int, rate: float) -> list[tuple[list[int], Reply, bool]]:
        """Each request's prompt and reply, and whether it had a key."""
        requests, due = [], time.monotonic()
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(60))
        async with session, asyncio.TaskGroup() as group:
            for number in range(count):
                due += self.rng.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                prompt, reply, has_key = (
                    self.rng.choices(range(1000, 9000), k=self.rng.choice(LENGTHS)),
                    Reply(),
                    number % 5 == 0,
                )
                if number % 2 and len(earlier := self.rng.choice(requests[-40:])[0]) < LONGEST_PROMPT:
                    prompt = [*earlier, *expected_tokens(earlier, OUTPUT_TOKENS), *prompt]
                body, urls = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS}, [self.doomed.url, self.steady.url]
                requests.append((prompt, reply, has_key))
                group.create_task(
                    ask_resumably(session, urls, body, reply, str(number))
                    if has_key
                    else ask(session, self.steady.url, body, reply)
                )
        return requests

    async def is_all_free(self) -> bool:
        def is_free(cluster: dict) -> bool:
            active = any(router["active"] for router in cluster["routers"])
            return not (active or any(worker[name] for worker in cluster["workers"] for name in HELD))

        for router in (self.steady, self.doomed):
            await router.wait_for_workers(self.workers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                for router in (self.steady, self.doomed):
                    await router.wait_for("/admin/cluster", is_free)
                return True
        return False


def print_sources(cluster: dict) -> bool:
    print(
        "Prompt tokens by source:", next(each for each in cluster["routers"] if each["id"] == "steady")["prompt_tokens"]
    )
    return True


def report(chaos: Chaos, requests: list[tuple[list[int], Reply, bool]], is_free: bool) -> bool:
    lost = [reply for _, reply, _ in requests if not reply.is_whole]
    wrong = sum(
        reply.is_whole and reply.tokens != expected_tokens(prompt, OUTPUT_TOKENS) for prompt, reply, _ in requests
    )
    print(f"{len(requests):,} requests under {len(chaos.faults)} faults: {dict(Counter(f for f, _ in chaos.faults))}")
    print(f"Lost {len(lost)}, wrong {wrong}, held afterwards: {'nothing' if is_free else 'SOMETHING'}")
    for error, count in Counter(str(reply.error) for reply in lost).most_common(5):
        print(f"  {count} lost to {error}")
    size = len(chaos.megabytes) // 4
    quarters = [statistics.median(chaos.megabytes[size * index : size * (index + 1) + 1]) for index in range(4)]
    print("Router memory in each quarter of the run, MB:", ", ".join(f"{each:,.0f}" for each in quarters))
    ordinary = [reply for _, reply, has_key in requests if not has_key and reply.times]
    for kind in dict.fromkeys(FAULTS):
        pauses = []
        for at in (at for fault, at in chaos.faults if fault == kind):
            live = (reply for reply in ordinary if reply.times[0] <= at + 0.2 and at <= reply.times[-1])
            pauses.append(max((reply.longest_gap(at, at + 0.2) for reply in live), default=0.0))
        if pauses:
            print(f"Longest pause after a {kind}: median {statistics.median(pauses):.2f} s, most {max(pauses):.2f} s")
    return is_free and not (lost or wrong)


async def main(args: argparse.Namespace) -> bool:
    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, args.seed, args.disaggregate)
        for router in (chaos.steady, chaos.doomed):
            await router.wait_for_workers(chaos.workers)
        faults = asyncio.create_task(chaos.cause_faults())
        requests = await chaos.offer(args.requests, args.rate)
        faults.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await faults
        await chaos.steady.wait_for("/admin/cluster", print_sources)
        return report(chaos, requests, await chaos.is_all_free())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--rate", type=float, default=45, help="requests/s")
    parser.add_argument("--disaggregate", default="always", choices=("auto", "always"))
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(0 if uvloop.run(main(parser.parse_args())) else 1)
