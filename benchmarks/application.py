"""`python -m benchmarks.application`: embeddings and reranking beside `vllm serve`, and a further model's memory."""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import psutil

from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup, add_setup_arguments, setup_from
from benchmarks.goodput.systems import running
from harness.cluster import baton_up
from harness.programs import run

EMBEDDER, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SYSTEMS = {"baton": Settings(), "vllm": Settings(in_process=True)}
WORDS = ("the", "library", "opens", "at", "nine", "and", "closes", "before", "dinner", "on", "most", "days")
TURNS = 3


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def passages(count: int) -> list[str]:
    return [text(64) for _ in range(count)]


# Its name, clients, calls of each, inputs of a call, route and body.
LOADS = {
    EMBEDDER: [
        ("one batch of 256 passages", 1, 1, 256, "/v1/embeddings", lambda n: {"input": passages(n)}),
        ("32 clients with one query each", 32, 12, 1, "/v1/embeddings", lambda n: {"input": text(12)}),
    ],
    RERANKER: [
        ("4 clients with 32 documents", 4, 3, 32, "/rerank", lambda n: {"query": text(12), "documents": passages(n)}),
    ],
}


async def inputs_a_second(url: str, clients: int, calls: int, inputs: int, path: str, body) -> float:
    async def client(session: aiohttp.ClientSession) -> None:
        for _ in range(calls):
            async with session.post(url + path, json=body(inputs)) as reply:
                await reply.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        began = time.monotonic()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return clients * calls * inputs / (time.monotonic() - began)


def throughput(setup: Setup) -> None:
    """The systems take turns, and each is paused during the other's."""
    with contextlib.ExitStack() as stack:
        systems = {}
        for name, settings in SYSTEMS.items():
            systems[name] = stack.enter_context(running(name, settings, setup))
            asyncio.run(inputs_a_second(systems[name].url, *LOADS[setup.model][0][1:]))
            systems[name].pause()
        for load_name, *load in LOADS[setup.model]:
            samples = {name: [] for name in systems}
            for name in [*systems] * TURNS:
                with systems[name].resumed():
                    samples[name].append(asyncio.run(inputs_a_second(systems[name].url, *load)))
            ours, theirs = map(statistics.median, samples.values())
            print(f"| {load_name} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} |", flush=True)


def router_memory() -> None:
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), "--context=0") as cluster:
        router = psutil.Process(cluster.get("/admin/cluster")["routers"][0]["pid"])
        for model in (EMBEDDER, "distilbert/distilgpt2"):
            before = router.memory_info().rss
            run("baton", "scale", "--url", cluster.url, "--add-model", model)
            body = {"model": model, "prompt": "Hello"}
            cluster.wait_until(lambda body=body: cluster.http.post("/tokenize", json=body).is_success, "it is served")
            print(f"{model} adds {(router.memory_info().rss - before) / 2**20:.0f} MB to the router")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(description=__doc__)
    add_setup_arguments(parser)
    setup = setup_from(parser.parse_args())
    print("| load | vllm serve, inputs/s | Baton | ratio |\n| --- | --- | --- | --- |")
    for model in LOADS:
        throughput(replace(setup, model=model, max_model_len=512))
    router_memory()
