"""How vLLM's flags spread a worker or a data-parallel group over nodes, read long before vLLM has loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.common.errors import StartError
from baton.common.network import is_loopback
from baton.common.parallel_flags import ParallelFlags


@dataclass(frozen=True)
class NodeLayout:
    count: int
    rank: int
    master_addr: str
    workers: int  # one for each data-parallel rank

    @classmethod
    def of(cls, flags: Sequence[str]) -> "NodeLayout":
        given = ParallelFlags(flags)
        count, rank = given.number("--nnodes", 1, 1), given.number("--node-rank", 0, 0)
        workers, devices = given.workers, given.devices
        if rank >= count:
            raise StartError(f"--node-rank must be below --nnodes, which is {count}")
        if given.is_headless and not rank and workers == 1:  # a group's node may name its ranks instead
            raise StartError("--headless is for the nodes after the first: give --nnodes, and a --node-rank from 1")
        if devices % count:
            raise StartError(f"--nnodes {count} must divide the product of the parallel sizes, which is {devices}")
        if workers > 1 and workers % count:
            raise StartError(f"--nnodes {count} must divide --data-parallel-size {workers}: a rank lies on one node")
        return cls(count, rank, given.text("--master-addr") or "127.0.0.1", workers)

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
