"""`baton doctor`: each check says what it found, or how to fix it."""

import argparse
import asyncio
import importlib.util
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.cli.admin import add_router_arguments, call_router
from baton.cli.private_redis import redis_program
from baton.common.errors import StartError
from baton.common.sizes import format_size
from baton.common.versions import versions
from baton.state.health import memory_share
from baton.state.members import Members
from baton.state.store import RedisAway, Store

_VLLM_VERSION = "0.32.0"
_FULL_SHARE = 0.9
_INSTALL = "run `make install`, or install Baton with its `cpu` or `cuda` extra"


@dataclass(frozen=True)
class Finding:
    text: str
    mend: str | None = None
    is_warning: bool = False

    def __str__(self) -> str:
        if not self.mend:
            return f"ok    {self.text}"
        return f"{'warn' if self.is_warning else 'FAIL'}  {self.text}\n      To fix: {self.mend}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_router_arguments(parser)
    parser.add_argument("--redis", default=os.environ.get("BATON_REDIS"), help="also try this Redis URL")
    parser.add_argument(
        "--cluster",
        default=os.environ.get("BATON_CLUSTER") or "baton",
        help="the cluster's prefix in that Redis (default: baton)",
    )


def run(args: argparse.Namespace) -> int:
    healthy = True
    for check in (_install, _redis, _cluster):
        for finding in check(args):
            print(finding)
            healthy &= finding.mend is None or finding.is_warning
    return 0 if healthy else 1


def _install(args: argparse.Namespace) -> Iterator[Finding]:
    found = versions()
    vllm = f"{found.vllm_distribution} {found.vllm}" if found.vllm else "none"
    if (found.vllm or "").partition("+")[0] != _VLLM_VERSION:
        yield Finding(f"Baton needs vLLM {_VLLM_VERSION}, and found {vllm}", _INSTALL)
    elif not importlib.util.find_spec("nixl"):
        yield Finding("NIXL is not installed", _INSTALL)
    else:
        command = [sys.executable, "-c", "import baton.engine.kv.connector, nixl"]
        loaded = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if loaded.returncode:
            cause = loaded.stderr.strip().rpartition("\n")[2]
            yield Finding(f"vLLM does not load: {cause}", f"remove the environment, then {_INSTALL}")
        else:
            yield Finding(f"{vllm} and NIXL load")


def _redis(args: argparse.Namespace) -> Iterator[Finding]:
    async def look() -> tuple[float | None, int]:
        store = Store(args.redis, args.cluster)
        try:
            return await memory_share(store), len(await Members(store).live())
        finally:
            await store.close()

    if not args.redis:
        if redis_program():
            yield Finding("redis-server is installed")
        return
    try:
        share, members = asyncio.run(look())
    except StartError as error:
        yield Finding(str(error), "correct --redis")
        return
    except RedisAway as error:
        mend = "check its host, port, password, TLS settings and ACL, and that it is a primary with memory to spare"
        yield Finding(f"Redis takes no write at --redis: {error.cause}", mend)
        return
    yield Finding("Redis answers and runs scripts")
    if share and share > _FULL_SHARE:
        yield Finding(
            f"Redis is {share:.0%} full", "raise its maxmemory, or lower --retention-seconds", is_warning=True
        )
    advice = None if members else "give this command the services' --cluster, and them this --redis"
    yield Finding(f"{members} services are registered in the cluster {args.cluster!r}", advice)


def _cluster(args: argparse.Namespace) -> Iterator[Finding]:
    try:
        cluster = call_router(args, "/admin/cluster")
        transfers = call_router(args, "/admin/check_transfers", "POST", seconds=90)["transfers"]
    except StartError as error:
        yield Finding(str(error), "run `baton up`, or give this command --url and --api-key")
        return
    mends = {"off": "install redis-server, or give --redis", "away": "start Redis, or correct the router's --redis"}
    yield Finding(f"the router's Redis is {cluster['redis']}", mends.get(cluster["redis"]))
    for worker in cluster["workers"]:
        if worker["refused"]:
            yield Finding(f"{worker['id']} is refused: its {worker['refused']}", "start it with the others' flags")
        else:
            mend = "read its log, and check that --worker-token is the router's" if worker["state"] == "dead" else None
            yield Finding(f"{worker['id']} is {worker['state']}", mend)
    yield from map(transfer_finding, transfers) if transfers else _why_no_transfer(cluster["workers"])


def _why_no_transfer(workers: list[dict[str, Any]]) -> Iterator[Finding]:
    roles: defaultdict[str, set[str]] = defaultdict(set)
    for worker in workers:
        if worker["tasks"] in ([], ["generate"]):
            roles[worker["model"]].add(worker["role"])
    if not workers:
        yield Finding("the router has no worker", "start one with the router's --redis and --worker-token")
    elif any({"context", "generation"} <= each for each in roles.values()):
        yield Finding("no KV transfer was tried", "have a context and a generation worker ready and awake")
    elif roles:
        yield Finding("no KV transfer was tried, as each model's workers have one role")


def transfer_finding(transfer: dict[str, Any]) -> Finding:
    pair = f"{transfer['context']} to {transfer['generation']}"
    if error := transfer["error"]:
        if "pipeline" in error or "fingerprint" in error:
            mend = "give both one vLLM, cache format and pipeline stage. Until then, each serves whole requests"
            return Finding(f"KV cannot move from {pair}: {error}", mend, is_warning=True)
        mend = "let workers reach each other on every TCP port at --advertise-host, and check UCX_NET_DEVICES"
        return Finding(f"KV did not move from {pair}: {error}", mend)
    transport, rate = transfer["transport"] or "an unknown transport", transfer["bytes_per_second"]
    text = f"KV of {transfer['transferred_tokens']} tokens moved from {pair} over {transport}"
    text += f", at {format_size(rate)}/s" if rate else ""
    if transfer["device"] == "cuda" and transfer["same_machine"] and "tcp/" in transport:
        mend = (
            "for CUDA IPC, let the workers share their PID and IPC namespaces and see each other's GPUs, and keep "
            "cuda_ipc in UCX_TLS. Between pods, use RDMA"
        )
        return Finding(f"{text}: that is TCP between GPUs of one machine", mend, is_warning=True)
    return Finding(text)
