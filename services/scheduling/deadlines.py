"""When a request's tokens are due by default, and how much prefill a step may carry within that."""

from typing import NamedTuple

from baton.scheduling.cost import MAX_SLICE_SECONDS, CostModel

# The default targets, as multiples of the times that a request takes alone.
FIRST_TOKEN_FACTOR = 5.0
GAP_FACTOR = 8.0
# The default gap target, in paces. Longer steps than that save almost no more first tokens, and stall more streams.
_LONGEST_GAP_PACES = 1.75
# How far a burst of prompts may put a stream behind its pace. A reply of 100 tokens then takes 5% longer.
_MOST_LAG_PACES = 5
# No reader notices a shorter gap, and on a GPU a shorter one would leave prefill too little of each step.
_LEAST_GAP_SECONDS = 0.1
# One overrun stalls every stream of its worker, so a step stays this many standard errors below its deadline.
_STANDARD_ERRORS = 4


class GapTargets(NamedTuple):
    """A stream gets a token every `pace` seconds, on average, and never waits more than `longest` for one."""

    pace: float
    longest: float

    @classmethod
    def of(cls, cost: CostModel, gap_target: float | None) -> "GapTargets":
        """A gap target that the operator gave bounds every gap."""
        pace = gap_target or default_pace(cost)
        return cls(pace, gap_target or _LONGEST_GAP_PACES * pace)

    def slack(self, lead: float, waited: float = 0.0) -> float:
        """The time until a stream's next token is due. It is `lead` ahead of its pace, and has `waited` already."""
        until_too_far_behind = self.longest + lead + _MOST_LAG_PACES * self.pace
        return min(max(until_too_far_behind, self.pace), self.longest - waited)


def default_pace(cost: CostModel) -> float:
    return max(GAP_FACTOR * cost.decode_seconds(1, 0), _LEAST_GAP_SECONDS)


def default_first_token_target(cost: CostModel, prompt_tokens: int) -> float:
    return max(FIRST_TOKEN_FACTOR * (cost.step + cost.prefill_seconds(prompt_tokens)), _least_first_token_target(cost))


def safety_factor(noise: float) -> float:
    """How many times its predicted time a step may really take."""
    return 1 + _STANDARD_ERRORS * noise


def prefill_budget(cost: CostModel, slack: float, noise: float, streams: int, context_tokens: int) -> float:
    """The seconds of prefill in a step whose streams are due in `slack` seconds.

    With no streams, the deadline is that of a prompt which arrives as the step begins. Less prefill than a step's
    fixed cost would be mostly waste, so a step carries that much even if its streams are then late.
    """
    if not streams:
        return max(min(_least_first_token_target(cost), MAX_SLICE_SECONDS), cost.step)
    return max(slack / safety_factor(noise) - cost.decode_seconds(streams, context_tokens), cost.step, 1e-9)


def _least_first_token_target(cost: CostModel) -> float:
    """Even the shortest prompt may have to wait for the step under way, and then for its own."""
    return 2 * default_pace(cost)
