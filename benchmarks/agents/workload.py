"""Picks the conversations, and says what an unbounded cache would compute of them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from baton.bench.errors import BenchError
from baton.bench.schedule import Schedule, trace_schedule
from baton.common.trace import TraceRequest, read_trace, shrunk_blocks

SHRINK = 64  # one token for each of the trace's blocks
BLOCK = 128  # vLLM's default on CPUs, which the peers have
WINDOW = 2176
# Conversations start one after another over this share of a run, and each lasts for the rest.
_STARTING_SHARE = 0.25


def conversations(path: Path, count: int, turns: int) -> list[TraceRequest]:
    """The first turns of the first main conversations that have so many within the window, all equally long."""
    chains: defaultdict[int, dict[int | None, list[TraceRequest]]] = defaultdict(dict)
    for turn in read_trace(path):
        chains[turn.scope].setdefault(turn.conversation, []).append(turn)
    mains = (own[min(own)][:turns] for _, own in sorted(chains.items()))
    fitting = [chain for chain in mains if len(chain) == turns and all(map(_fits, chain))][:count]
    if len(fitting) < count:
        raise BenchError(f"{path} has only {len(fitting)} conversations with {turns} turns that fit")
    requests = []
    for position, chain in enumerate(fitting):
        first, span = chain[0].arrival_seconds, chain[-1].arrival_seconds - chain[0].arrival_seconds
        start = _STARTING_SHARE * position / (count - 1)
        requests += [
            replace(turn, arrival_seconds=start + (1 - _STARTING_SHARE) * (turn.arrival_seconds - first) / span)
            for turn in chain
        ]
    return sorted(requests, key=lambda turn: turn.arrival_seconds)


def schedule_of(trace: Sequence[TraceRequest], rate: float) -> Schedule:
    return replace(trace_schedule(trace, rate, SHRINK), workload="agents")


def unbounded(schedule: Schedule, block: int) -> tuple[list[int], int]:
    """The prompt tokens that one unbounded cache computes of each request, and the tokens that it ends up with."""
    seen: set[int] = set()
    computed = []
    for arrival in schedule.arrivals:
        tokens = [(each.key, index) for each in arrival.request.passages for index in range(each.tokens)]
        blocks = [hash(tuple(tokens[:end])) for end in range(block, len(tokens) + 1, block)]
        hits = len(list(itertools.takewhile(seen.__contains__, blocks[: (len(tokens) - 1) // block])))
        computed.append(len(tokens) - hits * block)
        seen.update(blocks)
    return computed, len(seen) * block


def _fits(turn: TraceRequest) -> bool:
    return shrunk_blocks(turn, SHRINK)[1] + turn.output_tokens // SHRINK < WINDOW
