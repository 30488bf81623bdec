"""`python -m benchmarks.footprint [flags of baton up]`: how soon a cluster serves, beside `vllm serve`, and its size.

Each time runs until a first token has arrived, with the model's files cached. The two systems start in turns.
"""

import argparse
import contextlib
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from baton.common.dtypes import emulates_bfloat16
from baton.common.forking import MALLOC_TUNABLES
from baton.common.network import free_ports
from harness.cluster import MODEL, START_SECONDS, Api, Cluster, baton_up
from harness.programs import ENVIRONMENT, descendants, run, serving
from harness.requests import chat

IDLE_SECONDS = 10
VLLM = "`vllm serve`"
# Its quickest start: by default it runs the model in a third process, which imports vLLM once more.
VLLM_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "GLIBC_TUNABLES": MALLOC_TUNABLES,  # as Baton's engines have
}


class Measures:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.memory: defaultdict[str, list[float]] = defaultdict(list)
        self.idle_cores: list[float] = []

    def first_token(self, name: str, api: Api, began: float) -> None:
        api.post(chat("Hello", max_tokens=1))
        self.seconds[name].append(time.monotonic() - began)
        print(f"{name}: {self.seconds[name][-1]:.1f} s", file=sys.stderr)

    def size(self, name: str, pid: int) -> None:
        processes = [psutil.Process(pid), *descendants(pid)]
        self.memory[name].append(sum(each.memory_full_info().pss for each in processes) / 2**30)

    def report(self) -> None:
        peer = statistics.median(self.seconds[VLLM])
        print(f"| until a first token | seconds | over {VLLM} |\n| --- | --- | --- |")
        for name, times in self.seconds.items():
            print(f"| {name} | {statistics.median(times):.1f} | {statistics.median(times) / peer:.2f} |")
        for name, sizes in self.memory.items():
            print(f"Memory of {name}: {statistics.median(sizes):.2f} GB (proportional set size)")
        print(f"Idle CPU of `baton up`: {statistics.median(self.idle_cores):.1%} of a core")


def start_vllm(folder: Path, model: str, measures: Measures) -> None:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", "--enforce-eager"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--kv-cache-memory-bytes={512 << 20}"]
    command += ["--dtype=float32"] * emulates_bfloat16()  # as Baton chooses
    began, api = time.monotonic(), Api(f"http://127.0.0.1:{port}")
    with serving(folder / "vllm.log", *command, env=ENVIRONMENT | VLLM_VARIABLES) as server:
        server.wait_until(api.is_healthy, "vLLM is ready", START_SECONDS)
        measures.first_token(VLLM, api, began)
        measures.size(VLLM, server.process.pid)


@contextlib.contextmanager
def started(name: str, folder: Path, flags: list[str], measures: Measures) -> Iterator[Cluster]:
    began = time.monotonic()
    with baton_up(folder, *flags, data_dir=folder / "data") as cluster:
        measures.first_token(name, cluster, began)
        yield cluster


def sleep_and_wake(cluster: Cluster, measures: Measures) -> None:
    def is_asleep() -> bool:
        return all(each["state"] == "sleeping" and not cluster.engine(name) for name, each in cluster.workers().items())

    cluster.wait_until(is_asleep, "every worker sleeps")
    measures.first_token("a sleeping model", cluster, time.monotonic())


def stay_idle(cluster: Cluster, measures: Measures) -> None:
    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    cluster.wait_until_nothing_is_held()
    processes = [psutil.Process(cluster.server.process.pid), *cluster.processes()]
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    measures.idle_cores.append((cpu_seconds() - before) / IDLE_SECONDS)
    measures.size("`baton up`", cluster.server.process.pid)


def kill_an_engine(cluster: Cluster, measures: Measures) -> None:
    """The time runs until the router gives that worker work again, and a request has then been answered."""
    began = time.monotonic()
    cluster.signal("generation-0", signal.SIGKILL, engine=True)
    cluster.wait_until_whole()
    measures.first_token("a killed engine", cluster, began)


def add_a_worker(cluster: Cluster, measures: Measures) -> None:
    before, began = cluster.workers(), time.monotonic()
    count = 1 + sum(each["role"] == "generation" for each in before.values())
    run("baton", "scale", f"--generation={count}", f"--url={cluster.url}", timeout=START_SECONDS)
    cluster.wait_until(lambda: len(cluster.workers()) > len(before), "the router knows the new worker")
    cluster.wait_until_whole()
    measures.first_token("an added worker", cluster, began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=2)
    args, flags = parser.parse_known_args()
    flags, measures = [f"--model={args.model}", *flags], Measures()
    with tempfile.TemporaryDirectory() as name:
        folder, sleepy = Path(name), [*flags, "--sleep-idle-seconds=3"]
        with started("`baton up`, with a new --data-dir", folder, sleepy, measures) as cluster:
            for _ in range(args.rounds):
                sleep_and_wake(cluster, measures)
        for _ in range(args.rounds):
            start_vllm(folder, args.model, measures)
            with started("`baton up`", folder, flags, measures) as cluster:
                stay_idle(cluster, measures)
                kill_an_engine(cluster, measures)
                add_a_worker(cluster, measures)
    measures.report()


if __name__ == "__main__":
    main()
