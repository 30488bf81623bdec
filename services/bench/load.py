"""Open-loop load: a request is sent when it is due, whatever has become of the earlier ones."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from baton.bench.client import Client
from baton.bench.errors import BenchError
from baton.bench.outcome import Outcome
from baton.bench.prompts import Prompts
from baton.bench.schedule import Arrival, Schedule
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
    """With `skip_idle`, the clock jumps to the next arrival when nothing is in flight. No overlap changes by that."""
    prompts = Prompts()
    origin = time.monotonic()
    tasks: list[asyncio.Task[Outcome]] = []
    in_flight = 0
    idle = asyncio.Event()

    async def send(arrival: Arrival, due: float) -> Outcome:
        nonlocal in_flight
        late_seconds = round(max(0.0, time.monotonic() - due), 5)
        outcome = await client.send(arrival.request, prompts, due)
        outcome.sent_seconds, outcome.late_seconds = round(arrival.seconds, 5), late_seconds
        in_flight -= 1
        if not in_flight:
            idle.set()
        on_outcome(outcome)
        return outcome

    async with asyncio.TaskGroup() as group:
        for arrival in schedule.arrivals:
            if skip_idle and await _is_set_by(idle, origin + arrival.seconds):
                origin = min(origin, time.monotonic() + SETTLE_SECONDS - arrival.seconds)
            due = origin + arrival.seconds
            await asyncio.sleep(due - time.monotonic())
            in_flight += 1
            idle.clear()
            tasks.append(group.create_task(send(arrival, due)))
    return Run(schedule.workload, schedule.rate, schedule.seed, [task.result() for task in tasks])


async def _is_set_by(event: asyncio.Event, deadline: float) -> bool:
    try:
        return await asyncio.wait_for(event.wait(), deadline - time.monotonic())
    except TimeoutError:
        return False
