"""Which systems are measured, and with what."""

import argparse
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.bench.arguments import positive_float
from baton.bench.calibration import Calibration
from baton.bench.workloads import WORKLOADS
from benchmarks.goodput.settings import Settings, parse_settings
from benchmarks.goodput.systems import SYSTEMS


@dataclass(frozen=True)
class Entry:
    label: str
    system: str
    # None stands for those that the sweep chose.
    settings: Settings | None


@dataclass(frozen=True)
class Load:
    workload: str
    rates: tuple[float, ...]
    requests: int
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    loads: tuple[Load, ...] = ()
    bisect: bool = False
    skip_idle: bool = True
    unloaded_lengths: tuple[int, ...] = ()
    unloaded_repeats: int = 0
    burst_workloads: tuple[str, ...] = ()
    burst_requests: int = 0
    # How often the unloaded times and each burst are measured.
    rounds: int = 3
    # How many systems are in memory together, and take turns.
    together: int = 3
    # A goodput must hold in one run of this many requests, as short runs let a queue grow unseen.
    confirm_requests: int = 0


def scaled(load: Load, calibration: Calibration) -> Load:
    """Reads the rates as multiples of the rate at which the mixed workload's prefill fills one core."""
    lengths = [WORKLOADS["mixed"](index).prompt_tokens for index in range(3)]
    prefill_seconds = statistics.fmean(map(calibration.first_token_seconds, lengths))
    return replace(load, rates=tuple(round(rate / prefill_seconds, 2) for rate in load.rates))


def is_decided(rate: float, share_by_rate: Mapping[float, float], required_share: float) -> bool:
    """Whether a higher rate has held or a lower one has failed, so that this one cannot be the goodput."""
    return any(rate <= tried if share >= required_share else rate >= tried for tried, share in share_by_rate.items())


def parse_entry(text: str) -> Entry:
    """Reads `replicas` or `replicas:batch=96,threshold=48`."""
    system, _, settings = text.partition(":")
    if system not in SYSTEMS:
        raise argparse.ArgumentTypeError(f"unknown system {system!r}; choose from {', '.join(SYSTEMS)}")
    if settings and system.startswith("baton"):
        raise argparse.ArgumentTypeError("Baton is measured with its defaults, and takes no settings")
    try:
        return Entry(text, system, parse_settings(settings) if settings else None)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"bad settings in {text!r}: {error}") from error


def parse_load(text: str) -> Load:
    """Reads `mixed=0.4,0.8`, or `mixed=0.4,0.8/30x2` for 30 requests a run and two seeds."""
    workload, _, rest = text.partition("=")
    rates, _, size = rest.partition("/")
    requests, _, seeds = (size or "45x3").partition("x")
    if workload not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"unknown workload {workload!r}; choose from {', '.join(WORKLOADS)}")
    if not all(count.isdecimal() and int(count) > 0 for count in (requests, seeds)):
        raise argparse.ArgumentTypeError(f"expected REQUESTSxSEEDS after the slash, as in 30x2, got {size!r}")
    return Load(workload, tuple(map(positive_float, rates.split(","))), int(requests), tuple(range(int(seeds))))
