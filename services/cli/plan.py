"""What `baton up --dry-run` prints."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from baton.cli import machine
from baton.cli.crew import MEMORY_FLAG, Crew, Member
from baton.cli.layout import Layout
from baton.cli.models import flag_value
from baton.common.sizes import format_size, parse_size

VLLM_GPU_SHARE = 0.92  # its default --gpu-memory-utilization


def describe_plan(args: argparse.Namespace, layout: Layout, data_dir: Path) -> str:
    crew = layout.crew
    heads = ["Worker", "Model", "GPUs" if crew.gpus else "Cores", "Dtype", "Weights", "Cache"]
    rows = [heads, *(_row(args, crew, member) for member in crew.members)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(itertools.starmap(str.ljust, zip(row, widths, strict=True))).rstrip() for row in rows)
    return "\n".join([f"Baton would run on {layout.summary}.", "", *table, "", *_notes(args, layout, data_dir)])


def _row(args: argparse.Namespace, crew: Crew, member: Member) -> list[str]:
    model, dtype = member.model, member.dtype or member.model.dtype(member.role)
    weights = crew.weight_bytes(member)
    own_size = model.option("--kv-cache-size", member.role)
    if size := parse_size(own_size) if own_size else args.kv_cache_size:
        cache = format_size(size)
    elif each_rank := model.option("--kv-cache-memory-bytes", member.role):
        cache = f"{each_rank} bytes for each rank"
    elif crew.gpus:
        given = flag_value(crew.members[member].command, MEMORY_FLAG) or model.option(MEMORY_FLAG)
        totals = [crew.gpu_memory.get(gpu, 0) for gpu in member.devices]
        cache = _gpu_cache(float(given or VLLM_GPU_SHARE), totals, weights)
    else:
        own_cap = model.option("--kv-cache-cap", member.role) if not model.is_first else None
        cache = f"grows to {format_size(parse_size(own_cap) if own_cap else member.settings['kv_cache_cap'])}"
    return [member.name, model.name, ",".join(member.devices), dtype or "auto", format_size(weights), cache]


def _gpu_cache(share: float, totals: list[int], weights: int) -> str:
    if not all(totals):  # the driver does not say, as for a MIG slice
        return f"the rest of {share:.0%} of each GPU"
    room = int(share * min(totals) * len(totals))
    rest = f"under {format_size(room - weights)}" if room > weights else "NONE: the weights do not fit"
    return f"{rest}, of the {format_size(room)} that it may use"


def _notes(args: argparse.Namespace, layout: Layout, data_dir: Path) -> Iterator[str]:
    crew = layout.crew
    if args.kv_ram:
        yield f"Each worker also has a tier of {format_size(args.kv_ram)} in RAM."
    yield f"{format_size(machine.free_memory())} of this machine's memory is free."
    for model in {member.model.name: member.model for member in crew.members}.values():
        if not (checkpoint := crew.checkpoint(model)).is_downloaded:
            yield f"It would download {format_size(checkpoint.file_bytes)} for {model.name}."
    yield f"It would serve at {args.uds or ', '.join(layout.urls)}, and keep its state in {data_dir}."
