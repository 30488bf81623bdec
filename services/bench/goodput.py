"""Which requests are good, and the highest rate at which enough of them are."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from baton.bench.calibration import Calibration
from baton.bench.outcome import Outcome

Verdict = Literal["good", "failed", "slow_first_token", "stalled"]


class Targets(msgspec.Struct, frozen=True):
    calibration: Calibration
    first_token_factor: float = 5.0
    gap_factor: float = 8.0
    good_share: float = 0.9

    def first_token_limit(self, prompt_tokens: int) -> float:
        return self.first_token_factor * self.calibration.first_token_seconds(prompt_tokens)

    def gap_limit(self, prompt_tokens: int) -> float:
        return self.gap_factor * self.calibration.gap_seconds(prompt_tokens)

    def judge(self, outcome: Outcome) -> Verdict:
        if outcome.error is not None or outcome.first_token_seconds is None:
            return "failed"
        if outcome.first_token_seconds > self.first_token_limit(outcome.prompt_tokens):
            return "slow_first_token"
        if max(outcome.all_gaps_seconds, default=0.0) > self.gap_limit(outcome.prompt_tokens):
            return "stalled"
        return "good"

    def is_good_on_average(self, outcome: Outcome) -> bool:
        """As vLLM's `--goodput` and DistServe count: the gap limit is for the mean time per token, not for each."""
        if self.judge(outcome) in ("failed", "slow_first_token"):
            return False
        return all(sum(gaps) <= len(gaps) * self.gap_limit(outcome.prompt_tokens) for gaps in outcome.gaps_seconds)


class Goodput(msgspec.Struct, frozen=True):
    # The highest tested rate that held, and the next tested rate above it. None where there is no such rate.
    held_rate: float | None
    failed_rate: float | None
    # Where the straight line between those two crosses the required share.
    estimate: float | None

    def __str__(self) -> str:
        if self.held_rate is None:
            return f"below {self.failed_rate:.3g}"
        if self.estimate is None:
            return f"at least {self.held_rate:.3g}"
        return f"{self.estimate:.3g} (held {self.held_rate:.3g}, not {self.failed_rate:.3g})"


def find_goodput(share_by_rate: Mapping[float, float], required_share: float) -> Goodput:
    held = max((rate for rate, share in share_by_rate.items() if share >= required_share), default=None)
    failed = min((rate for rate in share_by_rate if held is None or rate > held), default=None)
    if held is None or failed is None:
        return Goodput(held, failed, None)
    fraction = (share_by_rate[held] - required_share) / (share_by_rate[held] - share_by_rate[failed])
    return Goodput(held, failed, held + fraction * (failed - held))
