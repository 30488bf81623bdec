"""Takes a plan's measurements on several systems. They take turns at each run, so a host that drifts hits all alike."""

import asyncio
import itertools
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from baton.bench.calibration import Calibration, calibrate
from baton.bench.client import Client, connect
from baton.bench.display import showing_progress
from baton.bench.errors import BenchError
from baton.bench.goodput import Targets
from baton.bench.load import Run, run_load, warm_up
from baton.bench.outcome import Outcome
from baton.bench.schedule import Arrival, Schedule, poisson_schedule
from baton.bench.summary import good_share, good_share_on_average
from baton.bench.workloads import LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, WORKLOADS
from benchmarks.goodput.host import InterferenceMeter, probe_seconds
from benchmarks.goodput.plan import Load, Plan, is_decided
from benchmarks.goodput.prediction import predict
from benchmarks.goodput.processes import StartError
from benchmarks.goodput.results import Measurement
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup
from benchmarks.goodput.systems import System, running

CALIBRATED_LENGTHS = (SHORT_PROMPT_TOKENS, 600, LONG_PROMPT_TOKENS)
CALIBRATION_REPEATS = 7
REQUEST_SECONDS = 90

Step = Callable[[Client, Measurement], Awaitable[None]]
Rule = Callable[[Sequence[Outcome], Targets], float]
RULES: tuple[Rule, ...] = (good_share, good_share_on_average)


def calibrate_on_plain_vllm(setup: Setup, lengths: Sequence[int] = CALIBRATED_LENGTHS) -> Calibration:
    """On one core, which is what each worker of the other systems has."""

    async def on(url: str) -> Calibration:
        async with connect(url, setup.model) as client:
            await warm_up(client)
            return await calibrate(client, lengths, CALIBRATION_REPEATS)

    with running("vllm-one-core", Settings(), setup) as system:
        return asyncio.run(on(system.url))


@dataclass(frozen=True)
class Contestant:
    system: System
    measurement: Measurement


@dataclass(frozen=True)
class Contest:
    """A system that fails is recorded as such, so that the others are still measured."""

    plan: Plan
    setup: Setup
    targets: Targets
    save: Callable[[], None]

    def run(self, measurements: Sequence[Measurement]) -> None:
        with ExitStack() as stack:
            contestants = [each for measurement in measurements if (each := self._start(measurement, stack))]
            meter = InterferenceMeter(self.setup.cores)
            for _ in range(self.plan.rounds if self.plan.unloaded_repeats else 0):
                self._take_turns(contestants, self._unloaded)
            for workload in self.plan.burst_workloads * self.plan.rounds:
                self._take_turns(contestants, partial(self._burst, workload))
            for load in self.plan.loads:
                for rate in load.rates:
                    undecided = [each for each in contestants if not self._is_decided(each.measurement, load, rate)]
                    for seed in load.seeds:
                        schedule = poisson_schedule(load.workload, load.requests, rate, seed)
                        self._take_turns(undecided, partial(self._offer, schedule))
                for contestant, rule in itertools.product(contestants if self.plan.confirm_requests else (), RULES):
                    self._confirm(contestant, load, rule)
            for measurement in measurements:
                measurement.foreign_cpu_share = meter.share()
        self.save()

    def _confirm(self, contestant: Contestant, load: Load, rule: Rule) -> None:
        """Goes down from the highest rate that held. A long run takes the place of its rate's short ones."""
        runs, predicted = contestant.measurement.runs, contestant.measurement.predicted_runs
        held = [rate for rate, share in self._shares(runs, load, rule).items() if share >= self.targets.good_share]
        for rate in sorted((rate for rate in load.rates if rate <= max(held, default=0)), reverse=True):
            schedule = poisson_schedule(load.workload, self.plan.confirm_requests, rate, len(load.seeds))
            if (load.workload, rate, schedule.seed) not in {(run.workload, run.rate, run.seed) for run in runs}:
                for each in (runs, predicted):
                    each[:] = [run for run in each if (run.workload, run.rate) != (load.workload, rate)]
                self._take_turns([contestant], partial(self._offer, schedule))
            if self._shares(runs, load, rule).get(rate, 1.0) >= self.targets.good_share:
                return

    def _start(self, measurement: Measurement, stack: ExitStack) -> Contestant | None:
        print(f"starting {measurement.system} with {measurement.settings}", file=sys.stderr)
        try:
            system = stack.enter_context(running(measurement.system, measurement.settings, self.setup))
        except StartError as error:
            _fail(measurement, error)
            return None
        system.pause()
        return Contestant(system, measurement)

    def _take_turns(self, contestants: Sequence[Contestant], step: Step) -> None:
        for contestant in contestants:
            if contestant.measurement.error:
                continue
            contestant.measurement.probe_seconds.append(probe_seconds(self.setup.cores))
            try:
                with contestant.system.resumed():
                    asyncio.run(self._turn(contestant, step))
            except (StartError, BenchError) as error:
                _fail(contestant.measurement, error)
            self.save()

    async def _turn(self, contestant: Contestant, step: Step) -> None:
        async with connect(contestant.system.url, self.setup.model, timeout_seconds=REQUEST_SECONDS) as client:
            await warm_up(client)
            await step(client, contestant.measurement)

    async def _unloaded(self, client: Client, into: Measurement) -> None:
        into.unloaded.append(await calibrate(client, self.plan.unloaded_lengths, self.plan.unloaded_repeats))

    async def _burst(self, workload: str, client: Client, into: Measurement) -> None:
        """Everything at once, which saturates the system. It has no rate."""
        arrivals = tuple(Arrival(0.0, WORKLOADS[workload](index)) for index in range(self.plan.burst_requests))
        into.bursts.append(await run_load(client, Schedule(workload, 0.0, 0, arrivals)))

    async def _offer(self, schedule: Schedule, client: Client, into: Measurement) -> None:
        print(into.label, file=sys.stderr)
        if into.system == "baton":
            into.predicted_runs.append(await asyncio.to_thread(predict, client.api_url, schedule))
        with showing_progress(schedule, self.targets) as advance:
            into.runs.append(await run_load(client, schedule, advance, self.plan.skip_idle))

    def _is_decided(self, measurement: Measurement, load: Load, rate: float) -> bool:
        shares = (self._shares(measurement.runs, load, rule) for rule in RULES)
        return self.plan.bisect and all(is_decided(rate, each, self.targets.good_share) for each in shares)

    def _shares(self, runs: Sequence[Run], load: Load, rule: Rule) -> dict[float, float]:
        runs = [run for run in runs if run.workload == load.workload]
        return {
            tried: rule([each for run in runs if run.rate == tried for each in run.outcomes], self.targets)
            for tried in {run.rate for run in runs}
        }


def _fail(measurement: Measurement, error: Exception) -> None:
    measurement.error = str(error)
    print(f"{measurement.label} failed: {error}", file=sys.stderr)
