"""The KV transport, from UCX's tables to the words of `baton doctor`."""

import pytest

from baton.cli.doctor import transfer_finding
from baton.worker.transports import Transports


def table(scope, memory, *rows, thread="[vm:7 :0]"):
    """In the form that UCX prints."""
    lines = [
        f"| agent {scope} cfg#1 |",
        f"| remote memory read by ucp_get*(multi) into {memory} memory from {memory} |",
    ]
    lines += ["+----+----+----+", "| Range | Description | Config |", *(f"| {' | '.join(row)} |" for row in rows)]
    return [f"[1798512679.466939] {thread}   {line}\n" for line in lines]


def test_the_largest_reads_of_the_caches_memory_name_the_transport():
    within = table("intra-node", "cuda", ("0..64", "copy-out", "tcp/eth0"), ("65..inf", "zero-copy", "cuda_ipc/cuda"))
    between = table(
        "inter-node",
        "cuda",
        ("0..64", "copy-out", "tcp/eth0"),
        ("65..inf", "zero-copy", "rc/mlx5_0:1"),
        thread="[vm:8 :0]",
    )
    lines = [line for pair in zip(within, between, strict=True) for line in pair]
    lines += table("self", "cuda", ("0..inf", "zero-copy", "cuda_copy/cuda"))
    lines += table("intra-node", "host", ("0..inf", "zero-copy", "cma/memory"))
    transports = Transports()
    assert all(map(transports.take, lines))
    assert not transports.take("[1798512679.466939] [vm:7 :0]  ucp_ep.c:12 UCX  ERROR no route\n")
    assert (transports.within, transports.between) == ("cuda_ipc/cuda (zero-copy)", "rc/mlx5_0:1 (zero-copy)")


@pytest.mark.parametrize(
    ("device", "same_machine", "transport", "warns"),
    [
        ("cuda", True, "tcp/eth0 (software emulation)", True),
        ("cuda", True, "cuda_ipc/cuda (zero-copy)", False),
        ("cuda", False, "tcp/eth0 (software emulation)", False),
        ("cpu", True, "tcp/lo (software emulation)", False),
    ],
)
def test_doctor_warns_only_of_tcp_between_gpus_of_one_machine(device, same_machine, transport, warns):
    transfer = {"context": "c", "generation": "g", "error": None, "transferred_tokens": 9, "bytes_per_second": 3 << 30}
    text = str(transfer_finding(transfer | {"device": device, "same_machine": same_machine, "transport": transport}))
    assert f"over {transport}, at 3.0 GB/s" in text
    assert text.startswith("warn" if warns else "ok")
