"""Turns a trace into simulated requests."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from baton.common.trace import TraceRequest, shrunk_blocks
from baton.simulate.errors import SimulationError
from baton.simulate.request import Request


@dataclass(frozen=True, slots=True)
class Workload:
    requests: list[Request]
    block_size: int  # tokens that one of their hashes covers

    @property
    def rate(self) -> float | None:
        """Requests a second, or None if all arrive at once."""
        span = self.requests[-1].arrival_seconds
        return len(self.requests) / span if span else None


def from_trace(
    trace: Sequence[TraceRequest], engine_block_size: int, rate: float | None = None, shrink: int = 1
) -> Workload:
    """Stretches the trace's clock to a mean of `rate` and divides its lengths by `shrink`, as `baton bench` does."""
    start = trace[0].arrival_seconds
    span = trace[-1].arrival_seconds - start
    if rate and not span:
        raise SimulationError(f"all {len(trace)} requests of the trace arrive at once, so it has no rate to change")
    stretch = len(trace) / span / rate if rate else 1.0
    # The trace says nothing of sharing inside one of its blocks, so smaller ones would only cost time.
    block_size = max(engine_block_size, shrunk_blocks(trace[0], shrink)[0])
    requests = []
    for line in trace:
        id_tokens, tokens = shrunk_blocks(line, shrink)
        # Chained like an engine's hashes, so that an id means nothing apart from its prefix.
        chain = list(itertools.accumulate(line.hash_ids, lambda parent, id_: hash((parent, id_)), initial=line.scope))
        ends = range(block_size, min(tokens, len(line.hash_ids) * id_tokens) + 1, block_size)
        blocks = tuple(chain[(end - 1) // id_tokens + 1] for end in ends)
        arrival, output = (line.arrival_seconds - start) * stretch, max(1, line.output_tokens // shrink)
        requests.append(Request(arrival, tokens, output, blocks, conversation=line.conversation))
    return Workload(requests, block_size)
