"""Interactive requests beside a batch that never runs out."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from baton.bench.client import Client, connect
from baton.bench.errors import BenchError
from baton.bench.goodput import Targets
from baton.bench.load import run_load, warm_up
from baton.bench.outcome import Outcome
from baton.bench.schedule import Schedule
from baton.bench.workloads import SHORT_PROMPT_TOKENS
from benchmarks.batch import batch_api
from benchmarks.batch.workload import OUTPUT_TOKENS, completions, interactive
from benchmarks.goodput.settings import DEFAULT_MAX_SEQUENCES

_COUNTERS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")  # Baton's routers have these too
_LINES_PER_SECOND, _MOST_LINES = 100, 50_000  # of one window; enough to outlast all of a turn's windows on CPUs
_PEERS_LINES_AT_ONCE = 2 * DEFAULT_MAX_SEQUENCES
_BATCH_PRIORITY = 1  # vLLM serves the lowest first, and the default is 0

Endless = Callable[[Client, list[dict]], contextlib.AbstractAsyncContextManager[None]]


@dataclass
class AtLoad:
    alone: list[Outcome] = field(default_factory=list)
    beside: list[Outcome] = field(default_factory=list)
    tokens_per_second: list[float] = field(default_factory=list)


@dataclass
class Figures:
    """One system's, over all of its turns."""

    batch_tokens_per_second: list[float] = field(default_factory=list)
    loads: dict[float, AtLoad] = field(default_factory=dict)


@contextlib.asynccontextmanager
async def through_batch_api(client: Client, bodies: list[dict]) -> AsyncIterator[None]:
    async with batch_api.open_sdk(client.api_url.removesuffix("/v1")) as sdk:
        batch = await batch_api.submit(sdk, bodies)
        yield
        if (batch := await sdk.batches.retrieve(batch.id)).status != "in_progress" or batch.request_counts.failed:
            raise BenchError(f"the batch should still run, but is {batch.status}, with {batch.request_counts}")
        await batch_api.wait_for(sdk, await sdk.batches.cancel(batch.id), "cancelled")


@contextlib.asynccontextmanager
async def with_low_priority(client: Client, bodies: list[dict]) -> AsyncIterator[None]:
    lines = iter(bodies)

    async def keep_sending() -> None:
        for body in lines:
            url, body = f"{client.api_url}/completions", body | {"priority": _BATCH_PRIORITY}
            async with client.session.post(url, json=body, raise_for_status=True) as reply:
                await reply.read()
        raise BenchError("the batch has run out of lines")

    async with asyncio.TaskGroup() as group:
        senders = [group.create_task(keep_sending()) for _ in range(_PEERS_LINES_AT_ONCE)]
        yield
        for sender in senders:
            sender.cancel()


@dataclass
class Contest:
    model: str
    targets: Targets
    loads: list[float]
    seconds: float  # of each window
    capacity: float | None = None  # the requests a second that are 100% load: the first system's lines a second
    figures: dict[str, Figures] = field(default_factory=dict)

    async def take_turn(self, name: str, url: str, endless: Endless, seed: int) -> None:
        """The batch runs alone both before and after the loads, since the host drifts."""
        figures = self.figures.setdefault(name, Figures(loads={load: AtLoad() for load in self.loads}))
        bodies = completions(self.model, min(_MOST_LINES, round(_LINES_PER_SECOND * self.seconds)))
        async with connect(url, self.model, timeout_seconds=self._longest_good_request()) as client:
            await warm_up(client)
            async with endless(client, bodies):
                await asyncio.sleep(self.seconds)  # at first all of its work is prefill
                await self._batch_alone(name, client)
                self.capacity = self.capacity or figures.batch_tokens_per_second[0] / (
                    SHORT_PROMPT_TOKENS + OUTPUT_TOKENS
                )
                for load, into in figures.loads.items():
                    print(f"{name}: {load:.0%} load beside the batch", file=sys.stderr)
                    schedule = self._schedule(load, seed)
                    speed, run = await asyncio.gather(self._tokens_per_second(client), run_load(client, schedule))
                    into.tokens_per_second.append(speed)
                    into.beside += run.outcomes
                await self._batch_alone(name, client)
            await warm_up(client)  # until the last of the batch has left the engines
            for load, into in figures.loads.items():
                print(f"{name}: {load:.0%} load alone", file=sys.stderr)
                into.alone += (await run_load(client, self._schedule(load, seed), skip_idle=True)).outcomes

    def _schedule(self, load: float, seed: int) -> Schedule:
        return interactive(load * self.capacity, self.seconds, seed)

    def _longest_good_request(self) -> float:
        """A request that takes longer has missed a target, so there is no need to wait for it."""
        limits = self.targets.first_token_limit(SHORT_PROMPT_TOKENS), self.targets.gap_limit(SHORT_PROMPT_TOKENS)
        return limits[0] + OUTPUT_TOKENS * limits[1]

    async def _batch_alone(self, name: str, client: Client) -> None:
        print(f"{name}: the batch alone", file=sys.stderr)
        self.figures[name].batch_tokens_per_second.append(await self._tokens_per_second(client))

    async def _tokens_per_second(self, client: Client) -> float:
        tokens, began = await _tokens_so_far(client), time.monotonic()
        await asyncio.sleep(self.seconds)
        return (await _tokens_so_far(client) - tokens) / (time.monotonic() - began)


async def _tokens_so_far(client: Client) -> float:
    async with client.session.get(f"{client.api_url.removesuffix('/v1')}/metrics", raise_for_status=True) as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(sample.value for family in families for sample in family.samples if sample.name in _COUNTERS)
