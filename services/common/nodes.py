"""How vLLM's flags spread a worker or a data-parallel group over nodes, read long before vLLM has loaded."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.common.environment import flags_from_environment, whole_number
from baton.common.errors import StartError
from baton.common.network import is_loopback

# Each flag's short form, and its default, which is also its least value.
_NUMBERS = {
    "--nnodes": ("-n", 1),
    "--node-rank": ("-r", 0),
    "--data-parallel-size": ("-dp", 1),
    "--tensor-parallel-size": ("-tp", 1),
    "--pipeline-parallel-size": ("-pp", 1),
    "--prefill-context-parallel-size": ("-pcp", 1),
}


@dataclass(frozen=True)
class NodeLayout:
    count: int
    rank: int
    master_addr: str
    workers: int  # one for each data-parallel rank

    @classmethod
    def of(cls, flags: Sequence[str]) -> "NodeLayout":
        given = _read(flags)
        count, rank, workers, tensor, pipeline, context = (_number(flag, given) for flag in _NUMBERS)
        devices = workers * tensor * pipeline * context
        if rank >= count:
            raise StartError(f"--node-rank must be below --nnodes, which is {count}")
        if given.headless and not rank and workers == 1:  # a group's node may name its ranks instead
            raise StartError("--headless is for the nodes after the first: give --nnodes, and a --node-rank from 1")
        if devices % count:
            raise StartError(f"--nnodes {count} must divide the product of the parallel sizes, which is {devices}")
        if workers > 1 and workers % count:
            raise StartError(f"--nnodes {count} must divide --data-parallel-size {workers}: a rank lies on one node")
        return cls(count, rank, given.master_addr, workers)

    @property
    def splits_a_worker(self) -> bool:
        """Otherwise each node has whole workers."""
        return self.count > self.workers

    @property
    def is_headless(self) -> bool:
        """Whether this node only runs ranks for the worker on the first node."""
        return self.splits_a_worker and self.rank > 0


def require_reachable(layout: NodeLayout, host: str) -> None:
    """`host` is the address that this node gives the others, which would wait for ever on their own loopback."""
    if layout.count > 1 and is_loopback(host) and not layout.master_addr.startswith(("127.", "::1", "localhost")):
        raise StartError(
            f"the other nodes cannot reach this one at {host}: give its address with --host or --advertise-host"
        )


def differing_settings(one: Mapping[str, str], other: Mapping[str, str]) -> str:
    """The names of the settings on which two nodes or ranks disagree. Empty if there are none."""
    return ", ".join(sorted({name for name, _ in one.items() ^ other.items()}))


def _read(flags: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag, (short, default) in _NUMBERS.items():
        parser.add_argument(flag, "--" + flag[2:].replace("-", "_"), short, dest=flag, default=str(default))
    parser.add_argument("--master-addr", "--master_addr", default="127.0.0.1")
    parser.add_argument("--headless", action="store_true")
    return parser.parse_known_args([*flags_from_environment(parser), *flags])[0]


def _number(flag: str, given: argparse.Namespace) -> int:
    return whole_number(flag, getattr(given, flag), _NUMBERS[flag][1])
