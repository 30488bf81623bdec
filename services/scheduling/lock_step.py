"""Data-parallel ranks that run every step together, as those of a mixture of experts do.

A step takes as long as its slowest rank's work, plus the experts' work for the other ranks' tokens. So one rank's
prefill stalls every rank's streams, and ranks that prefill in the same step share most of its time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.scheduling.cost import CostModel
from baton.scheduling.fit import StepWork
from baton.scheduling.step_plan import Streams

# Stands for the callers of other ranks' streams, whose names are not exchanged.
_ANY_CALLER = "*"


def together(works: Sequence[StepWork], cost: CostModel) -> StepWork:
    """The work of a group's step, from that of each rank."""
    if len(works) == 1:
        return works[0]
    slowest = max(works, key=lambda work: (work.tokens > 0, work.seconds(cost)))
    peer_tokens = sum(work.tokens for work in works) - slowest.tokens
    return replace(slowest, peer_tokens=peer_tokens, has_adapter=any(work.has_adapter for work in works))


class RankLoad(NamedTuple):
    """What a rank has to do. Its flex work is no part of the streams and the tokens."""

    streams: int
    context_tokens: int
    prefill_tokens: int
    most_seconds: float = math.inf  # as in `Streams`
    slack: float = math.inf  # the least under its streams' own targets
    has_flex: bool = False
    longest_flex_step: float = math.inf  # as in `FlexPlanner`

    @classmethod
    def of(cls, streams: Streams, prefill_tokens: int) -> "RankLoad":
        slack = min(streams.slack.values(), default=math.inf)
        return cls(streams.count, streams.context_tokens, prefill_tokens, streams.most_seconds, slack)


@dataclass(frozen=True, slots=True)
class GroupLoad:
    """What all ranks have to do. With the cost and the streams from here, a rank can plan as if it were alone."""

    streams: int
    slowest: RankLoad  # the rank whose streams take longest
    prefilling_ranks: int
    most_prefill_tokens: int
    most_seconds: float
    slack: float
    flex_ranks: int
    longest_flex_step: float

    @classmethod
    def of(cls, ranks: Sequence[RankLoad], cost: CostModel) -> "GroupLoad":
        return cls(
            sum(rank.streams for rank in ranks),
            max(ranks, key=lambda rank: (rank.streams > 0, cost.decode_seconds(rank.streams, rank.context_tokens))),
            sum(rank.prefill_tokens > 0 for rank in ranks),
            max(rank.prefill_tokens for rank in ranks),
            min(rank.most_seconds for rank in ranks),
            min(rank.slack for rank in ranks),
            sum(rank.has_flex for rank in ranks),
            min(0.0 if rank.prefill_tokens else rank.longest_flex_step for rank in ranks),
        )

    def cost(self, own: CostModel, *, is_prefilling: bool = True) -> CostModel:
        """Each other rank that has prompts is taken to prefill as many tokens as this one."""
        return replace(
            own,
            step=own.step + own.peer_token * (self.streams - self.slowest.streams),
            prefill_token=own.prefill_token + own.peer_token * max(0, self.prefilling_ranks - is_prefilling),
        )

    def flex_inputs(self, cost: CostModel, own: Streams) -> tuple[CostModel, Streams]:
        """As `plan_inputs`. Each other rank that has flex work is taken to run as much of it as this one."""
        cost, streams = self.plan_inputs(cost, own)
        peers = cost.peer_token * max(0, self.flex_ranks - 1)
        return replace(
            cost, prefill_token=cost.prefill_token + peers, decode_stream=cost.decode_stream + peers
        ), streams

    def plan_inputs(self, cost: CostModel, own: Streams) -> tuple[CostModel, Streams]:
        """The cost of a rank's prefill, and the streams that it must leave time for."""
        is_elsewhere = self.slack < min(own.slack.values(), default=math.inf)
        slack = {**own.slack, _ANY_CALLER: self.slack} if is_elsewhere else own.slack
        return self.cost(cost), Streams(self.slowest.streams, self.slowest.context_tokens, self.most_seconds, slack)
