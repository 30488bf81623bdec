"""The real model's streams under kills, a freeze and a drain. Exits with 1 if any is lost or wrong.

The recomputation is timed on its own, as the first token of the same prompts and outputs, sent uncached.
Flags, such as `--kv-disk FOLDER`, go to `baton up`.
"""

import asyncio
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path

import aiohttp

from benchmarks.chaos.client import Reply, ask
from harness.cluster import Cluster, baton_up
from harness.requests import complete, random_tokens

FAULT_AT_TOKENS = 30
BODIES = [
    complete(random_tokens(size, seed), max_tokens=70, ignore_eos=True, temperature=1, seed=seed)
    for seed, size in enumerate((1400, 80, 80))
]
FAULTS = (
    ("kill the worker", signal.SIGKILL, False),
    ("kill its engine", signal.SIGKILL, True),
    ("freeze its engine", signal.SIGSTOP, True),
    ("drain the worker", signal.SIGTERM, False),
)


async def stream_all(cluster: Cluster, bodies: list[dict], fault: tuple[int, bool] | None = None) -> list[Reply]:
    replies = [Reply() for _ in bodies]
    async with asyncio.timeout(300), aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        for body, reply in zip(bodies, replies, strict=True):
            asking = group.create_task(ask(session, cluster.url, body | {"cache_salt": uuid.uuid4().hex}, reply))
            # One after another, or the short ones would end during the long one's prefill.
            while not (reply.tokens or asking.done()):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        if fault:
            while min(len(reply.tokens) for reply in replies) < FAULT_AT_TOKENS:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            cluster.signal("generation-0", fault[0], engine=fault[1])
    return replies


async def recomputation_seconds(cluster: Cluster, replies: list[Reply]) -> float:
    logs = [body["prompt"] + reply.tokens[:FAULT_AT_TOKENS] for body, reply in zip(BODIES, replies, strict=True)]
    began = time.monotonic()
    await stream_all(cluster, [complete(log, max_tokens=1) for log in logs])
    return time.monotonic() - began


async def main() -> bool:
    flags, all_right = ("--dtype=float32", "--max-model-len=2048", "--disaggregate=always", *sys.argv[1:]), True
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), *flags) as cluster:
        expected = await stream_all(cluster, BODIES)
        print(f"Recomputing the {len(BODIES)} streams takes {await recomputation_seconds(cluster, expected):.2f} s\n")
        print("| fault | streams whole and right | longest pause, s |\n|---|---|---|")
        for name, number, engine in FAULTS:
            replies = await stream_all(cluster, BODIES, (number, engine))
            right = sum(
                ours.is_whole and ours.tokens == each.tokens for ours, each in zip(replies, expected, strict=True)
            )
            print(f"| {name} | {right} of {len(BODIES)} | {max(reply.longest_gap() for reply in replies):.2f} |")
            all_right &= right == len(BODIES)
            cluster.wait_until_whole()
            cluster.wait_until_nothing_is_held()
    return all_right


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
