"""What every system has in common: the model and the cores."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from baton.bench.arguments import positive_int
from baton.bench.errors import BenchError
from baton.common.dtypes import emulates_bfloat16
from baton.common.settings import DEFAULT_MODEL
from benchmarks.tools import ROOT

DEFAULT_DTYPE = "float32" if emulates_bfloat16() else "bfloat16"  # what `baton up` takes for the default model


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: str
    max_model_len: int
    cores: tuple[int, ...]
    logs: Path
    cache_bytes_per_core: int = 1 << 30

    def with_cache(self, tokens_per_core: int) -> "Setup":
        from transformers import AutoConfig  # slow to import, and few benchmarks need it

        config = AutoConfig.from_pretrained(self.model)
        values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return replace(self, cache_bytes_per_core=tokens_per_core * values * (4 if self.dtype == "float32" else 2))


def add_setup_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--dtype", default=DEFAULT_DTYPE, help="of every system (default on this CPU: %(default)s)")
    add("--max-model-len", type=positive_int, default=4096, help="of the peers (default: 4096)")


def setup_from(args: argparse.Namespace) -> Setup:
    """Confines this process to two cores. Every server inherits that, so routers get no core of their own."""
    cores = tuple(sorted(os.sched_getaffinity(0))[:2])
    if len(cores) < 2:
        raise BenchError("the comparison needs two cores")
    os.sched_setaffinity(0, cores)
    return Setup(args.model, args.dtype, args.max_model_len, cores, ROOT / "build" / "benchmark-logs")
