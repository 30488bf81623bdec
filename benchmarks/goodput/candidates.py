"""The settings that the sweep tries. Step sizes follow the calibration, so that peers are tuned for this machine."""

import math

from msgspec.structs import replace

from baton.bench.goodput import Targets
from baton.bench.workloads import LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS
from benchmarks.goodput.plan import Entry, Load, parse_load, scaled
from benchmarks.goodput.settings import Settings

# Multiples of what one core prefills within the gap limit. A step also decodes, and `vllm` has two cores.
_STEP_SHARES = {"vllm": (0.8, 1.0, 1.3), "replicas": (0.4, 0.55, 0.75)}
_POLICIES = {"replicas": "power_of_two"}
# A worker that only prefills has no gap to keep, so its steps are not bounded.
_PREFILL_WORKER_THRESHOLDS = (50, 100, 200)
# For special tokens that a tokenizer adds.
_SPARE_TOKENS = 2


def candidates(targets: Targets) -> dict[Load, list[Entry]]:
    """By load, since settings can be told apart only near a system's limit."""
    seconds_per_token = targets.calibration.first_token_seconds(LONG_PROMPT_TOKENS) / LONG_PROMPT_TOKENS
    tokens_in_gap = targets.gap_limit(SHORT_PROMPT_TOKENS) / seconds_per_token
    separate = [_entry("pd-fixed", Settings(threshold=tokens)) for tokens in _PREFILL_WORKER_THRESHOLDS]
    colocated = [
        _entry(system, _chunked(math.ceil(share * tokens_in_gap), _POLICIES.get(system)))
        for system, shares in _STEP_SHARES.items()
        for share in shares
    ]
    # Past the limit, large steps win for the queue that they clear, though they stall streams at the rates that count.
    by_load = {"mixed=0.55/21x1": separate, "mixed=0.65/27x2": colocated}
    return {scaled(parse_load(load), targets.calibration): entries for load, entries in by_load.items()}


def _chunked(batch: int, policy: str | None) -> Settings:
    """About two prompts fit in a step, and a short one splits evenly, with no step spent on its last few tokens."""
    steps = math.ceil(2 * SHORT_PROMPT_TOKENS / batch)
    threshold = math.ceil(SHORT_PROMPT_TOKENS / steps) + _SPARE_TOKENS
    return Settings(batch, max(threshold, batch // 2) if steps == 1 else threshold, policy=policy)


def _entry(system: str, settings: Settings) -> Entry:
    settings = replace(settings, in_process=True)
    return Entry(f"{system}:{settings}", system, settings)
