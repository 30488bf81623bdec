"""Unloaded times by prompt length: the yardstick for what counts as good."""

from collections.abc import Iterable
from statistics import median
from typing import Annotated

import msgspec
import numpy as np

from baton.bench.client import Client
from baton.bench.errors import BenchError
from baton.bench.outcome import Outcome
from baton.bench.prompts import Prompts
from baton.bench.text import Passage
from baton.bench.workloads import Request

OUTPUT_TOKENS = 24
MAX_LENGTHS = 4

Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Unloaded(msgspec.Struct, frozen=True):
    """Medians for one prompt length, alone on the server and not in its cache."""

    prompt_tokens: Annotated[int, msgspec.Meta(ge=1)]
    first_token_seconds: Seconds
    gap_seconds: Seconds
    # From the first token to the second, which holds a disaggregated server's hand-off.
    first_gap_seconds: Seconds


class Calibration(msgspec.Struct, frozen=True):
    model: str
    points: Annotated[list[Unloaded], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        self.points.sort(key=lambda point: point.prompt_tokens)

    def first_token_seconds(self, prompt_tokens: int) -> float:
        return self._interpolate(prompt_tokens, [point.first_token_seconds for point in self.points])

    def gap_seconds(self, prompt_tokens: int) -> float:
        return self._interpolate(prompt_tokens, [point.gap_seconds for point in self.points])

    def _interpolate(self, prompt_tokens: int, seconds: list[float]) -> float:
        return float(np.interp(prompt_tokens, [point.prompt_tokens for point in self.points], seconds))

    def check_covers(self, model: str, lengths: Iterable[int]) -> None:
        if model != self.model:
            raise BenchError(f"the calibration is of {self.model}, but the server runs {model}")
        shortest, longest = self.points[0].prompt_tokens, self.points[-1].prompt_tokens
        for length in lengths:
            if not shortest <= length <= longest:
                raise BenchError(
                    f"the calibration covers prompts of {shortest} to {longest} tokens, but one here has {length}; "
                    "calibrate with this workload"
                )


def lengths_to_calibrate(lengths: Iterable[int]) -> list[int]:
    """A few lengths that span the given ones."""
    distinct = sorted(set(lengths))
    if len(distinct) <= MAX_LENGTHS:
        return distinct
    return sorted({round(length) for length in np.geomspace(distinct[0], distinct[-1], MAX_LENGTHS).tolist()})


async def calibrate(client: Client, lengths: Iterable[int], repeats: int) -> Calibration:
    points = []
    for length in lengths:
        outcomes = [await _alone(client, length) for _ in range(repeats)]
        gaps = [outcome.all_gaps_seconds for outcome in outcomes]
        points.append(
            Unloaded(
                prompt_tokens=length,
                first_token_seconds=median(outcome.first_token_seconds or 0.0 for outcome in outcomes),
                gap_seconds=median(gap for stream in gaps for gap in stream),
                first_gap_seconds=median(stream[0] for stream in gaps),
            )
        )
    return Calibration(client.model, points)


async def _alone(client: Client, length: int) -> Outcome:
    outcome = await client.send(Request((Passage("alone", length),), OUTPUT_TOKENS), Prompts())
    if outcome.error or not outcome.all_gaps_seconds:
        raise BenchError(f"cannot calibrate a prompt of {length} tokens: {outcome.error or 'it came in one piece'}")
    return outcome
