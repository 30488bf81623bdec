"""When each request is sent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.bench.errors import BenchError
from baton.bench.text import Passage
from baton.bench.workloads import WORKLOADS, Request
from baton.common.trace import BLOCK_TOKENS, TraceRequest


@dataclass(frozen=True, slots=True)
class Arrival:
    seconds: float
    request: Request


@dataclass(frozen=True, slots=True)
class Schedule:
    workload: str
    rate: float
    seed: int
    arrivals: tuple[Arrival, ...]


def poisson_schedule(workload: str, count: int, rate: float, seed: int) -> Schedule:
    """A Poisson process given its count, so that a short run offers the stated rate whatever the seed."""
    times = np.sort(np.random.default_rng(seed).random(count)) * count / rate
    arrivals = (Arrival(float(time - times[0]), WORKLOADS[workload](index)) for index, time in enumerate(times))
    return Schedule(workload, rate, seed, tuple(arrivals))


def trace_schedule(trace: Sequence[TraceRequest], rate: float | None, shrink: int) -> Schedule:
    """Replays the trace, with its clock stretched to a mean of `rate` and its lengths divided by `shrink`."""
    start = trace[0].arrival_seconds
    span = trace[-1].arrival_seconds - start
    if span == 0:
        raise BenchError(f"all {len(trace)} requests of the trace arrive at once, so it has no rate; replay more")
    own_rate = len(trace) / span
    rate = rate or own_rate
    arrivals = (Arrival((line.arrival_seconds - start) * own_rate / rate, _shrunk(line, shrink)) for line in trace)
    return Schedule("trace", rate, 0, tuple(arrivals))


def _shrunk(line: TraceRequest, shrink: int) -> Request:
    passages = []
    for position, hash_id in enumerate(line.hash_ids):
        tokens = min(BLOCK_TOKENS, line.input_tokens - position * BLOCK_TOKENS)
        passages.append(Passage(f"block {hash_id}", max(1, tokens // shrink)))
    return Request(tuple(passages), max(1, line.output_tokens // shrink))
