"""Which ranks of a data-parallel group run on this node, and the settings of each one's worker."""

import dataclasses
import socket
from collections.abc import Sequence

from baton.common.errors import StartError
from baton.common.network import is_ip_address
from baton.common.nodes import NodeLayout, require_reachable
from baton.common.parallel_flags import ParallelFlags
from baton.common.processes import share
from baton.common.settings import DataParallelRank, Role, WorkerSettings

PORT_SETTINGS = ("port", "http_port", "kv_port")
_VLLM_RPC_PORT = 29550


def rank_id(group: str, rank: int) -> str:
    return f"{group}-dp{rank}"


def rank_port(first_port: int, local_rank: int) -> int:
    return first_port + len(PORT_SETTINGS) * local_rank


def local_ranks(role: Role, settings: WorkerSettings, host: str, cores: Sequence[str]) -> list[WorkerSettings]:
    """`host` is this node's address. The ranks divide `cores`, if there are any."""
    layout, given = NodeLayout.of(settings.vllm_args), ParallelFlags(settings.vllm_args)
    size = layout.workers
    count = given.number("--data-parallel-size-local", size // layout.count, 1, size)
    first = given.number("--data-parallel-start-rank", layout.rank * count, 0, size - count)
    if rank_port(max(getattr(settings, name) for name in PORT_SETTINGS), count) > 65535:
        raise StartError(f"the ports of {count} data-parallel ranks would pass 65535: each rank adds 3")
    address, is_whole = given.text("--data-parallel-address") or layout.master_addr, count == size
    if is_whole:
        address = "127.0.0.1"
    else:
        require_reachable(dataclasses.replace(layout, count=size, master_addr=address), host)
    usual_port = rank_port(settings.kv_port, count) if is_whole else _VLLM_RPC_PORT
    port = given.number("--data-parallel-rpc-port", usual_port, 1, 65535)
    name = settings.id or f"{role}-{socket.gethostname()}-{settings.port}"
    group = name if is_whole else f"{role}-{address}-{port}"
    if first == 0 and not is_ip_address(address):
        address = host  # a new pod's name may not exist yet, or may still be that of the pod before it
    return [
        dataclasses.replace(
            settings,
            id=rank_id(name, first + local),
            data_parallel=DataParallelRank(group, first + local, size, local, count, address, port),
            cpus=",".join(share(cores, count)[local]) if cores else None,
            **{name: rank_port(getattr(settings, name), local) for name in PORT_SETTINGS},  # type: ignore[arg-type]
        )
        for local in range(count)
    ]
