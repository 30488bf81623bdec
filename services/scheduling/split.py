"""Cuts one prompt among several workers, which compute their ranges at once and read each other's KV at every layer.

They go in rounds of one step each. One long step for each would leave no moment to take up another request.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton.scheduling.cost import MAX_SLICE_SECONDS, CostModel

# A range is whole blocks. Deep in a prompt even one block may take too long, and the last worker goes on alone.
_LONGEST_ROUND_SECONDS = 2 * MAX_SLICE_SECONDS


class Rounds(NamedTuple):
    cuts: tuple[int, ...]  # worker i of n takes the tokens from cuts[r * n + i] to the next cut in round r
    seconds: tuple[float, ...]  # of each round


NO_ROUNDS = Rounds((), ())


def plan_rounds(costs: Sequence[CostModel], start: int, tokens: int, block_size: int, most_tokens: int) -> Rounds:
    """`start` is on a block boundary, and `most_tokens` bounds a round. The last token is left to an ordinary step."""
    cuts, seconds, end = [start], [], tokens - 1
    while (blocks_left := -(-(end - cuts[-1]) // block_size)) >= len(costs) and most_tokens >= len(costs) * block_size:
        begin = cuts[-1]
        most_blocks = min(blocks_left, most_tokens // block_size)
        aim = min(MAX_SLICE_SECONDS, costs[0].prefill_seconds(most_blocks * block_size, begin) / len(costs))
        times: list[float] = []
        ends, at = [], begin
        for later, cost in zip(reversed(range(len(costs))), costs, strict=True):
            # The first range sets the time, and later ones are shorter, since they attend to more.
            wanted = cost.chunk_tokens(max(times, default=aim), at) / block_size
            blocks = max(1, min(round(wanted) if times else int(wanted), most_blocks - later))
            most_blocks -= blocks
            ends.append(min(at + blocks * block_size, end))
            times.append(cost.prefill_seconds(ends[-1] - at, at))
            at = ends[-1]
        if max(times) > _LONGEST_ROUND_SECONDS:
            break
        cuts += ends
        seconds.append(
            max(cost.step + (at - begin) * cost.transfer_token + own for cost, own in zip(costs, times, strict=True))
        )
    return Rounds(tuple(cuts), tuple(seconds))
