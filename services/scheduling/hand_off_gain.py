"""Whether a fleet would serve more with prefill on its context workers, and all streams on its generation workers.

The streams then share fewer reads of the weights. But the slower role sets the speed, so this gains only while both
have nearly equal work. One request's score cannot show that, since it depends on the requests that follow.
"""

import random

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import prefill_budget
from baton.scheduling.like_costs import LikeCosts
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS, Demand, Snapshot

# Hand-offs begin at this gain, and go on while there is any. Going back and forth is slower than either way.
_LEAST_GAIN = 0.05


def hand_offs_gain(demand: Demand, cached_tokens: int, fleet: Snapshot, rng: random.Random) -> bool:
    """Takes every request in the fleet to be like this one, and to be followed by another as it ends."""
    streams = demand.choices + sum(worker.streams for worker in fleet.workers)
    tokens = demand.known_tokens - cached_tokens
    # While most requests still wait for their prefill, they are a burst, which all workers should share.
    if streams <= len(fleet.workers) or 2 * sum(worker.prefill_tokens for worker in fleet.workers) > streams * tokens:
        return False
    output_tokens = min(demand.max_tokens - demand.earlier_tokens, RESERVED_OUTPUT_TOKENS)

    def prefill_seconds(cost: CostModel) -> float:
        return cost.prefill_seconds(tokens, cached_tokens)

    def decode_seconds(cost: CostModel, batch: float) -> float:
        own = cost.decode_seconds(1, demand.known_tokens + output_tokens // 2) - cost.step
        return demand.choices * output_tokens * (own + cost.step / batch)

    costs, prefillers, decoders = LikeCosts(demand.known_tokens), len(fleet.context), len(fleet.generation)
    generation, context = (costs.of(rng.choice(role)) for role in (fleet.generation, fleet.context))
    stretch = 1 + context.step / prefill_budget(context, slack=0.0, noise=0.0, streams=0, context_tokens=0)
    prefilling = prefill_seconds(context) * stretch / prefillers
    decoding = decode_seconds(generation, (streams - prefillers) / decoders) / decoders
    if not (prefilling and decoding):  # a worker that has not measured its costs
        return False
    mixed_rate = sum(
        workers / (prefill_seconds(cost) + decode_seconds(cost, streams / len(fleet.workers)))
        for workers, cost in ((prefillers, context), (decoders, generation))
    )
    gain = 1 / max(prefilling, decoding) / mixed_rate - 1
    # 1 while the context workers have their share of the streams, and 0 once they only prefill.
    mixing = sum(worker.streams for worker in fleet.context) / (prefillers * streams / len(fleet.workers))
    return gain > _LEAST_GAIN * min(mixing, 1.0)
