"""Starts one system and takes a plan's measurements on it."""

import asyncio
import time
from collections.abc import Callable

from baton.bench.calibration import Calibration, calibrate
from baton.bench.client import Client, connect
from baton.bench.display import showing_progress
from baton.bench.errors import BenchError
from baton.bench.goodput import Targets
from baton.bench.load import run_load, warm_up
from baton.bench.schedule import Arrival, Schedule, poisson_schedule
from baton.bench.summary import good_share
from baton.bench.workloads import LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, WORKLOADS
from benchmarks.goodput.interference import InterferenceMeter
from benchmarks.goodput.plan import Load, Plan, is_decided
from benchmarks.goodput.processes import StartError
from benchmarks.goodput.results import Measurement
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup
from benchmarks.goodput.systems import running

CALIBRATED_LENGTHS = (SHORT_PROMPT_TOKENS, 600, LONG_PROMPT_TOKENS)
CALIBRATION_REPEATS = 5
REQUEST_SECONDS = 90


def calibrate_on_plain_vllm(setup: Setup) -> Calibration:
    """On one core, which is what each worker of the other systems has."""

    async def on(url: str) -> Calibration:
        async with connect(url, setup.model) as client:
            await warm_up(client)
            return await calibrate(client, CALIBRATED_LENGTHS, CALIBRATION_REPEATS)

    with running("vllm-one-core", Settings(), setup) as url:
        return asyncio.run(on(url))


def measure(into: Measurement, plan: Plan, setup: Setup, targets: Targets, save: Callable[[], None]) -> None:
    """A system that fails is recorded as such, so that the others are still measured."""

    async def on(url: str) -> None:
        async with connect(url, setup.model, timeout_seconds=REQUEST_SECONDS) as client:
            await warm_up(client)
            if plan.unloaded_repeats:
                into.unloaded = await calibrate(client, plan.unloaded_lengths, plan.unloaded_repeats)
            for workload in plan.burst_workloads:
                into.bursts.append(await run_load(client, _burst(workload, plan.burst_requests)))
            save()
            for load in plan.loads:
                await offer(client, load)

    async def offer(client: Client, load: Load) -> None:
        share_by_rate: dict[float, float] = {}
        for rate in load.rates:
            if plan.bisect and is_decided(rate, share_by_rate, targets.good_share):
                continue
            outcomes = []
            for seed in load.seeds:
                schedule = poisson_schedule(load.workload, load.requests, rate, seed)
                with showing_progress(schedule, targets) as advance:
                    into.runs.append(await run_load(client, schedule, advance, plan.skip_idle))
                outcomes += into.runs[-1].outcomes
                save()
            share_by_rate[rate] = good_share(outcomes, targets)

    start = time.monotonic()
    try:
        with running(into.system, into.settings, setup) as url:
            meter = InterferenceMeter(setup.cores)
            asyncio.run(on(url))
            into.foreign_cpu_share = meter.share()
    except (StartError, BenchError) as error:
        into.error = str(error)
    into.seconds = round(time.monotonic() - start, 1)
    save()


def _burst(workload: str, count: int) -> Schedule:
    """Everything at once, which saturates the system. It has no rate."""
    return Schedule(workload, 0.0, 0, tuple(Arrival(0.0, WORKLOADS[workload](index)) for index in range(count)))
