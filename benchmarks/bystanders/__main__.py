"""`python -m benchmarks.bystanders`: the pause and the memory that one request costs, beside an undisturbed stream."""

import argparse
import asyncio
import random
import re
import tempfile
import time
import typing
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
import msgspec
import uvloop

from baton.common.network import free_ports
from benchmarks.bystanders import batches, cases
from benchmarks.bystanders.cases import Case
from benchmarks.scripted import processes
from harness.redis_server import RedisServer

PAUSE_SECONDS, MEGABYTES = 0.25, 200
_PATIENCE_SECONDS = 12  # some replies have a million tokens
_JSON = {"content-type": "application/json"}


@dataclass(frozen=True)
class Cost:
    case: Case
    status: str
    pause_seconds: float
    megabytes: float


class Bench:
    def __init__(self, router: processes.Service, session: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self._router, self._session = router, session
        self._complete = channel.unary_unary("/baton.v1.InferenceService/Complete")
        self._last_token = self._pause = 0.0
        self._token = asyncio.Event()

    async def stand_by(self) -> None:
        body = {"prompt": "Hello", "max_tokens": cases.WINDOW - 10, "stream": True}
        while True:
            async with self._session.post(self._router.url + "/v1/completions", json=body) as reply:
                async for _ in reply.content.iter_any():
                    now = time.monotonic()
                    self._pause, self._last_token = max(self._pause, now - self._last_token), now
                    self._token.set()

    async def measure(self, case: Case) -> Cost:
        data = case.body.SerializeToString() if case.path == "gRPC" else msgspec.json.encode(case.body)
        return await self.cost_of(case, self._send(case.path, data))

    async def cost_of(self, case: Case, call: Awaitable[str]) -> Cost:
        await self._next_tokens()  # the gap that encoding has caused here is not the router's
        self._pause, before = 0.0, self._router.megabytes()
        process = Path(f"/proc/{self._router.process.pid}")
        (process / "clear_refs").write_text("5")
        status = await call
        await self._next_tokens()
        peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024
        return Cost(case, status, self._pause, peak - before)

    async def _next_tokens(self) -> None:
        for _ in range(2):
            self._token.clear()
            await asyncio.wait_for(self._token.wait(), 120)

    async def _send(self, path: str, data: bytes) -> str:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                if path == "gRPC":
                    await self._complete(data)
                    return "200"
                async with self._session.post(self._router.url + path, data=data, headers=_JSON) as reply:
                    async for _ in reply.content.iter_any():
                        pass
                    return str(reply.status)
        except TimeoutError:
            return "left"
        except grpc.aio.AioRpcError as error:
            return error.code().name


def fields_by_path() -> dict[str, list[str]]:
    from baton.frontend.direct import ENDPOINTS

    schemas = {path: typing.get_type_hints(endpoint)["request"] for path, endpoint in ENDPOINTS.items()}
    return {
        path: sorted({"unknown", *(name for each in typing.get_args(schema) or [schema] for name in each.model_fields)})
        for path, schema in schemas.items()
    }


def report(name: str, costs: list[Cost]) -> None:
    statuses = ", ".join(f"{count} of {status}" for status, count in sorted(Counter(c.status for c in costs).items()))
    pause, memory = max(cost.pause_seconds for cost in costs), max(cost.megabytes for cost in costs)
    past = sum(cost.pause_seconds >= PAUSE_SECONDS or cost.megabytes >= MEGABYTES for cost in costs)
    print(f"| {name} | {statuses} | {pause:.3f} s | {memory:.0f} MB | {past} |", flush=True)


async def main(options: argparse.Namespace) -> None:
    kinds = {
        "undisturbed": lambda: [Case("hello", "/tokenize", cases.BASES["/tokenize"])] * 50,
        "long": cases.long_prompts,
        "agents": cases.agents,
        "alone": lambda: cases.valid(1),
        "pairs": lambda: cases.valid(2),
        "grpc": cases.over_grpc,
        "junk": lambda: cases.junk(fields_by_path()),
    }
    (grpc_port,), window = free_ports(1), f"--max-model-len={cases.WINDOW}"
    flags = (window, f"--grpc-port={grpc_port}", "--enable-auto-tool-choice", "--tool-call-parser=hermes")
    with (
        RedisServer() as redis,
        tempfile.TemporaryDirectory() as folder,
        processes.router("router-0", redis.url, f"--file-store={folder}", *flags) as router,
        processes.worker("generation-0", redis.url, 0.001, module="benchmarks.bystanders.worker") as worker,
    ):
        await router.wait_for_workers([worker])
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.max_receive_message_length", -1)]) as channel,
        ):
            bench = Bench(router, session, channel)
            bystander, began = asyncio.create_task(bench.stand_by()), router.megabytes()
            print("| requests | replies | longest pause | most memory added | past a target |\n|---|---|---|---|---|")
            for kind in options.kinds or (*kinds, "batches"):
                if kind == "batches":
                    await asyncio.to_thread(batches.write_inputs, Path(folder))
                    for api in ("openai", "anthropic"):
                        work = batches.run_batch(session, router.url, Path(folder, api))
                        report(f"a batch of {api}'s", [await bench.cost_of(Case(api, kind, None), work)])
                    continue
                chosen = [case for case in kinds[kind]() if re.search(options.match, f"{case.path} {case.name}")]
                costs = []
                for case in random.Random(0).sample(chosen, min(len(chosen), options.sample or len(chosen))):
                    costs.append(cost := await bench.measure(case))
                    if cost.pause_seconds >= options.show or cost.megabytes >= MEGABYTES or cost.status[0] == "5":
                        figures = f"{cost.status}, {cost.pause_seconds:.2f} s, {cost.megabytes:.0f} MB"
                        print(f"  {case.path} {case.name}: {figures}", flush=True)
                if costs:
                    report(kind, costs)
            print(f"The router's memory went from {began:.0f} to {router.megabytes():.0f} MB.")
            bystander.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="undisturbed, long, agents, alone, pairs, grpc, junk or batches")
    parser.add_argument("--match", default="", help="a pattern for the route and name of the requests to send")
    parser.add_argument("--sample", type=int, help="how many of each kind (default: all)")
    parser.add_argument("--show", type=float, default=PAUSE_SECONDS, help="name each request with this long a pause")
    uvloop.run(main(parser.parse_args()))
