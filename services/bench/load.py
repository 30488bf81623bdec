"""Sends a request when it is due, whatever has become of the others. Only a turn waits, for the reply before it."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from baton.bench.client import Client
from baton.bench.errors import BenchError
from baton.bench.outcome import Outcome
from baton.bench.prompts import Prompts
from baton.bench.schedule import Schedule
from baton.bench.text import Passage
from baton.bench.workloads import SHORT_PROMPT_TOKENS, Request

# Lets a server finish its clean-up before the rest of an idle stretch is skipped.
SETTLE_SECONDS = 0.1
WARM_UP_REQUESTS = 4
WARM_UP_OUTPUT_TOKENS = 8


class Run(msgspec.Struct):
    workload: str
    rate: float
    seed: int
    outcomes: list[Outcome]


async def warm_up(client: Client) -> None:
    """Pays for first-use costs on each worker, and fails early on a server that cannot be measured."""
    prompts = Prompts()
    requests = [
        Request((Passage(str(index), SHORT_PROMPT_TOKENS),), WARM_UP_OUTPUT_TOKENS) for index in range(WARM_UP_REQUESTS)
    ]
    for outcome in await asyncio.gather(*(client.send(request, prompts) for request in requests)):
        if outcome.error:
            raise BenchError(f"a warm-up request to {client.api_url} failed: {outcome.error}")


async def run_load(
    client: Client, schedule: Schedule, on_outcome: Callable[[Outcome], None] = lambda _: None, skip_idle: bool = False
) -> Run:
    """With `skip_idle`, the clock jumps to the next arrival when nothing is in flight. The load stays the same."""
    prompts = Prompts()
    origin = time.monotonic()
    threads: dict[object, list[int]] = {}
    for position, arrival in enumerate(schedule.arrivals):
        threads.setdefault(position if arrival.thread is None else ("thread", arrival.thread), []).append(position)
    outcomes: dict[int, Outcome] = {}
    in_flight = 0
    idle = asyncio.Event()

    async def send(positions: list[int], due: float) -> None:
        nonlocal in_flight
        last = schedule.arrivals[positions[0]]
        for position in positions:
            if (arrival := schedule.arrivals[position]) is not last:
                due = time.monotonic() + arrival.seconds - last.seconds
                await asyncio.sleep(arrival.seconds - last.seconds)
            sent_seconds, late_seconds = due - origin, max(0.0, time.monotonic() - due)
            outcome = outcomes[position] = await client.send(arrival.request, prompts, due)
            outcome.sent_seconds, outcome.late_seconds = round(sent_seconds, 5), round(late_seconds, 5)
            on_outcome(outcome)
            last = arrival
        in_flight -= 1
        if not in_flight:
            idle.set()

    async with asyncio.TaskGroup() as group:
        for positions in threads.values():
            seconds = schedule.arrivals[positions[0]].seconds
            if skip_idle and await _is_set_by(idle, origin + seconds):
                origin = min(origin, time.monotonic() + SETTLE_SECONDS - seconds)
            await asyncio.sleep(origin + seconds - time.monotonic())
            in_flight += 1
            idle.clear()
            group.create_task(send(positions, origin + seconds))
    return Run(schedule.workload, schedule.rate, schedule.seed, [outcome for _, outcome in sorted(outcomes.items())])


async def _is_set_by(event: asyncio.Event, deadline: float) -> bool:
    try:
        return await asyncio.wait_for(event.wait(), deadline - time.monotonic())
    except TimeoutError:
        return False
