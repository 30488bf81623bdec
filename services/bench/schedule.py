"""When each request is sent."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.bench.errors import BenchError
from baton.bench.text import Passage
from baton.bench.workloads import WORKLOADS, Request
from baton.common.trace import TraceRequest, shrunk_blocks


@dataclass(frozen=True, slots=True)
class Arrival:
    seconds: float
    request: Request
    # A later turn of a thread waits for the reply before it, and then for the time between the two arrivals.
    thread: int | None = None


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
    passage = functools.cache(Passage)  # a conversation repeats most of its passages in every turn

    def shrunk(position: int, line: TraceRequest) -> Request:
        id_tokens, tokens = shrunk_blocks(line, shrink)
        lengths = (min(id_tokens, tokens - start) for start in range(0, tokens, id_tokens))
        passages = [passage(f"block {line.scope} {id_}", n) for id_, n in zip(line.hash_ids, lengths, strict=False)]
        if (rest := tokens - len(passages) * id_tokens) > 0:
            passages.append(Passage(f"rest of {position}", rest))
        return Request(tuple(passages), max(1, line.output_tokens // shrink))

    arrivals = (
        Arrival((line.arrival_seconds - start) * own_rate / rate, shrunk(position, line), line.conversation)
        for position, line in enumerate(trace)
    )
    return Schedule("trace", rate, 0, tuple(arrivals))
