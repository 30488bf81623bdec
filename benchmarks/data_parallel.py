"""`python -m benchmarks.data_parallel`: a small mixture of experts on two ranks, in Baton and `vllm serve` in turns."""

import argparse
import signal
import tempfile
from functools import partial
from pathlib import Path

from baton.bench.arguments import positive_int
from benchmarks.goodput.processes import Server
from benchmarks.goodput.setup import setup_from
from benchmarks.goodput.systems import Launcher, baton
from benchmarks.vllm_bench import Case, compare, parse_case
from tests.support.tiny_models import build_chat_model

PARALLEL = ("--data-parallel-size=2", "--enable-expert-parallel")
# Large enough that a long prompt holds up the streams for several tenths of a second.
SHAPE = {"hidden_size": 512, "num_hidden_layers": 4, "head_dim": 128, "num_experts": 8, "moe_intermediate_size": 512}
CASES = (Case(200, 64, 1, 3), Case(200, 64, 16, 32), Case(1000, 96, 8, 16, input_spread_percent=95))


def vllm(launcher: Launcher) -> Server:
    """Each rank has one thread and no process beside it, as in Baton. vLLM's default would poll on the same cores."""
    flags = "--distributed-executor-backend=uni", "--worker-cls=benchmarks.patched_cpu_worker.PatchedCpuWorker"
    return launcher.vllm("server", launcher.setup.cores[:1], [*PARALLEL, *flags])


SYSTEMS = {"baton-group": partial(baton, flags=PARALLEL), "vllm-group": vllm}

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only an orderly exit stops the servers
    parser = argparse.ArgumentParser(description=__doc__)
    metavar = "IN,OUT,AT_ONCE,REQUESTS[,SPREAD]"
    parser.add_argument("--cases", type=parse_case, nargs="+", default=CASES, metavar=metavar)
    parser.add_argument("--turns", type=positive_int, default=2, help="for each system (default: %(default)s)")
    parser.set_defaults(dtype="float32", max_model_len=4096)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.model = str(build_chat_model(Path(folder), "experts", **SHAPE, initializer_range=0.02))
        compare(setup_from(arguments), list(SYSTEMS), arguments.cases, arguments.turns, SYSTEMS)
