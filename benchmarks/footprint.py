"""`python -m benchmarks.footprint [flags of baton up]`: time to ready, idle CPU and memory of a cluster."""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness.cluster import baton_up
from harness.requests import chat

IDLE_SECONDS = 20


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), *sys.argv[1:]) as cluster:
        print(f"Ready in {time.monotonic() - began:.0f} s")
        cluster.post(chat("Hello"))
        cluster.wait_until_nothing_is_held()
        processes = [psutil.Process(cluster.server.process.pid), *cluster.processes()]
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        print(f"Idle CPU: {(cpu_seconds(processes) - before) / IDLE_SECONDS:.1%} of a core")
        print(
            f"Memory: {sum(each.memory_full_info().pss for each in processes) / 2**30:.1f} GB (proportional set size)"
        )


if __name__ == "__main__":
    main()
