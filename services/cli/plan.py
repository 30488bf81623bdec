"""What `baton up --dry-run` prints."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from baton.cli import machine
from baton.cli.devices import gpu_share
from baton.cli.layout import Layout
from baton.cli.local_workers import LocalWorkers
from baton.cli.worker_spec import WorkerSpec
from baton.common.sizes import format_size, parse_size


def describe_plan(args: argparse.Namespace, layout: Layout, data_dir: Path) -> str:
    workers = layout.workers
    heads = ["Worker", "Model", "GPUs" if workers.gpus else "Cores", "Dtype", "Weights", "Cache"]
    rows = [heads, *(_row(args, workers, worker) for worker in workers.services)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(itertools.starmap(str.ljust, zip(row, widths, strict=True))).rstrip() for row in rows)
    return "\n".join([f"Baton would run on {workers.summary()}.", "", *table, "", *_notes(args, layout, data_dir)])


def _row(args: argparse.Namespace, workers: LocalWorkers, worker: WorkerSpec) -> list[str]:
    model, weights = worker.model, worker.weight_bytes
    own_size = model.option("--kv-cache-size", worker.role)
    each_rank = model.option("--kv-cache-memory-bytes", worker.role)
    if size := parse_size(own_size) if own_size else args.kv_cache_size:
        cache = format_size(size)
    elif each_rank:
        cache = f"{each_rank} bytes for each rank"
    elif workers.gpus:
        memory = machine.gpu_memory()
        totals = [memory.get(gpu, 0) for gpu in worker.devices]
        cache = _gpu_cache(gpu_share(worker), totals, weights)
    else:
        own_cap = model.option("--kv-cache-cap", worker.role) if not model.is_first else None
        cache = f"grows to {format_size(parse_size(own_cap) if own_cap else worker.settings['kv_cache_cap'])}"
    if worker.size > 1 and not (each_rank or (workers.gpus and not size)):
        cache += " for each rank"
    name = f"{worker.name} ({worker.size} ranks)" if worker.size > 1 else worker.name
    return [name, model.name, ",".join(worker.devices), worker.dtype or "auto", format_size(weights), cache]


def _gpu_cache(share: float, totals: list[int], weights: int) -> str:
    if not all(totals):  # the driver does not say, as for a MIG slice
        return f"the rest of {share:.0%} of each GPU"
    room = int(share * min(totals) * len(totals))
    rest = f"under {format_size(room - weights)}" if room > weights else "NONE: the weights do not fit"
    return f"{rest}, of the {format_size(room)} that it may use"


def _notes(args: argparse.Namespace, layout: Layout, data_dir: Path) -> Iterator[str]:
    if layout.workers.takes_turns:
        yield "The models do not all fit at once, so they would take turns."
    if args.kv_ram:
        yield f"Each worker also has a tier of {format_size(args.kv_ram)} in RAM."
    yield f"{format_size(machine.free_memory())} of this machine's memory is free."
    for name, checkpoint in {worker.model.name: worker.checkpoint for worker in layout.workers.services}.items():
        if not checkpoint.is_downloaded:
            yield f"It would download {format_size(checkpoint.file_bytes)} for {name}."
    yield f"It would serve at {args.uds or ', '.join(layout.urls)}, and keep its state in {data_dir}."
