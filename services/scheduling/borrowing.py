"""Learns which steps of a CPU engine gain from borrowed cores. A small one can lose, as threads wait for each other."""

from collections import defaultdict
from dataclasses import dataclass, field

from baton.scheduling.fit import StepWork

# The slower way is tried again now and then, since machines change. Those tries cost this share of the time.
_TRYING_SHARE = 0.01
_WEIGHT = 0.3
# Ratios are capped, so that one stalled step cannot make either choice look bad for long.
_MOST_RATIO = 2.0


@dataclass(slots=True)
class _Record:
    """How steps of one size have fared. A ratio is a step's time over the time predicted without borrowing."""

    ratios: dict[bool, float] = field(default_factory=lambda: {False: 1.0, True: 1.0})  # by whether it borrowed
    steps_since_try: int = 0


class BorrowingGain:
    def __init__(self) -> None:
        self._records: defaultdict[tuple[int, int], _Record] = defaultdict(_Record)

    def should_borrow(self, work: StepWork, idle_cores: int) -> bool:
        record = self._record(work, idle_cores)
        own, borrowed = record.ratios[False], record.ratios[True]
        record.steps_since_try += 1
        is_try = record.steps_since_try * _TRYING_SHARE > max(own, borrowed) / min(own, borrowed) - 1 + _TRYING_SHARE
        if is_try:
            record.steps_since_try = 0
        return (borrowed <= own) != is_try

    def add_step(self, work: StepWork, idle_cores: int, ratio: float, *, borrowed: bool) -> None:
        ratios, ratio = self._record(work, idle_cores).ratios, min(ratio, _MOST_RATIO)
        ratios[borrowed] += _WEIGHT * (ratio - ratios[borrowed])

    def _record(self, work: StepWork, idle_cores: int) -> _Record:
        return self._records[work.tokens.bit_length(), idle_cores]
