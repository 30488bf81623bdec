"""A shared prefill under kills, a freeze and a drain of either worker. Exits with 1 if its answer is lost or wrong."""

import signal
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos.real import FAULTS
from harness.cluster import Cluster, baton_up
from harness.requests import complete, random_tokens

BODY = complete(random_tokens(1400), max_tokens=8, ignore_eos=True, temperature=1, seed=0)


def ask(cluster: Cluster, fault: tuple[int, signal.Signals, bool] | None = None) -> tuple[str, float]:
    """The fault's first field is 0 for the helper, and 1 for the worker that would decode."""
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(cluster.post, BODY | {"cache_salt": uuid.uuid4().hex})
        cluster.wait_until(lambda: all(each["running"] for each in cluster.workers().values()), "both prefill", 30)
        if fault:
            time.sleep(1)
            members = sorted(cluster.workers().values(), key=lambda worker: worker["reserved_streams"])
            cluster.signal(members[fault[0]]["id"], fault[1], engine=fault[2])
    reply = asking.result()
    return reply.json()["choices"][0]["text"], cluster.record(reply)["timings"]["first_token_seconds"]


def main() -> bool:
    flags, all_right = ("--dtype=float32", "--max-model-len=2048", *sys.argv[1:]), True
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), *flags) as cluster:
        expected, seconds = ask(cluster)
        print(f"| fault | right | first token, s |\n|---|---|---|\n| none | | {seconds:.1f} |")
        for member, role in enumerate(("helper", "decoder")):
            for name, number, engine in FAULTS:
                cluster.wait_until_whole()
                cluster.wait_until_nothing_is_held(30)
                text, seconds = ask(cluster, (member, number, engine))
                print(f"| {role}: {name} | {text == expected} | {seconds:.1f} |", flush=True)
                all_right &= text == expected
    return all_right


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
