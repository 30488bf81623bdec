"""Shares this machine's cores, GPUs and memory between the workers of `baton up`."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil

from baton.common.errors import NoRoom
from baton.common.sizes import format_size
from baton.common.versions import versions

_IMPORT_BYTES = 700 << 20  # vLLM and torch, which a fork server shares with its forks
_PROCESS_BYTES = 500 << 20  # what a router or an engine adds to that: 300 MB with a tiny model, and some room
_LEAST_CACHE_BYTES = 256 << 20
_CACHE_SHARE = 0.6


def visible_gpus() -> list[str]:
    if not versions().vllm or versions().is_for_cpus or not shutil.which("nvidia-smi"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    return _ask_driver("uuid")


def gpu_memory() -> dict[str, int]:
    """Each GPU's memory in bytes, by its index and by its UUID."""
    rows = (line.split(", ") for line in _ask_driver("index,uuid,memory.total"))
    return {name: int(row[-1]) << 20 for row in rows if row[-1].isdigit() for name in row[:-1]}


def _ask_driver(fields: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return listed.stdout.splitlines() if listed.returncode == 0 else []


def usable_cores() -> list[str]:
    """One thread of each physical core: two of them would only compete for its vector units."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return [str(cpu) for cpu in by_core.values()]


def free_memory() -> int:
    """The available memory in bytes, or the container's limit if that is lower."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return min(psutil.virtual_memory().available, int(text) if text.isdigit() else 1 << 62)


def process_bytes(processes: int, imports: int) -> int:
    """The memory of routers and engines, without weights and caches. `imports` is how many import vLLM themselves."""
    return processes * _PROCESS_BYTES + imports * _IMPORT_BYTES


def cache_room(free: int, fixed: int, workers: int, cache_size: int | None) -> int:
    """The most that each CPU worker's cache may take, if all else takes `fixed`."""
    needed = fixed + workers * (cache_size or _LEAST_CACHE_BYTES)
    if needed > free:
        who = "one worker needs" if workers == 1 else f"{workers} workers need"
        raise NoRoom(
            f"too little memory: {who} {format_size(needed)}, and {format_size(free)} is free. "
            f"Use a smaller model or --kv-cache-size{', or fewer workers' * (workers > 1)}"
        )
    return max(_LEAST_CACHE_BYTES, int((free - fixed) * _CACHE_SHARE / workers))
