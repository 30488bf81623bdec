"""Decides what `baton up` runs: each service's ports, devices and settings."""

import argparse
import dataclasses
import logging
import os
import secrets
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.cli import machine
from baton.cli.devices import ROLES, seats, worker_counts
from baton.cli.flags import read_settings
from baton.cli.supervisor import Service
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address, listen
from baton.common.processes import share
from baton.common.settings import Role, RouterSettings, WorkerSettings

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_REDIS_MEMORY = "512mb"
_PARALLEL_SIZES = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--prefill-context-parallel-size", "-pcp"),
)
_MEMORY_FLAG = "--gpu-memory-utilization"
_SHARED_GPU_MEMORY = 0.85  # below vLLM's default, since each worker has a CUDA context too


@dataclass(frozen=True)
class Layout:
    services: Sequence[Service]
    urls: Sequence[str]
    grpc_addresses: Sequence[str]
    summary: str


@dataclass
class _WorkerPlan:
    role: Role
    name: str
    flags: list[str]  # after those that every service gets, so that they win
    ranks: int
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def vllm_option(arguments: Sequence[str], *flags: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        *flags, *(f"--{flag[2:].replace('-', '_')}" for flag in flags[:1] if "-" in flag[2:]), dest="it"
    )
    value: str | None = parser.parse_known_args(arguments)[0].it
    return value or os.environ.get(variable_name(flags[0]))


def lay_out(args: argparse.Namespace, folder: Path, fetch_model: Callable[[], int]) -> Layout:
    if not 0 < args.port <= 65536 - args.routers:
        raise StartError(f"--port must be from 1 to {65536 - args.routers}")
    http_ports = range(args.port, args.port + args.routers)
    for port in http_ports:
        listen(args.host, port).close()
    gpus = machine.visible_gpus()
    plans, weights = _plan_workers(args, len(gpus)), fetch_model()
    summary = _share_gpus(args, plans, gpus, folder) if gpus else _share_cores(args, plans, weights)
    ports = iter(port for port in free_ports(3 * len(plans) + 2 * args.routers + 1) if port not in http_ports)

    services: list[Service] = []
    redis = args.redis or _private_redis(services, folder, next(ports))
    shared = {"redis": redis, "worker_token": args.worker_token or secrets.token_hex(16)}
    workers = []
    for plan in plans:
        own = plan.settings | {name: next(ports) for name in ("port", "http_port", "kv_port")}
        own["vllm_args"] = (*args.vllm_args, *plan.flags)
        settings = read_settings(WorkerSettings, args, id=plan.name, host=_LOOPBACK, **shared, **own)
        services.append(_service(plan.role, settings, plan.environment, stop_order=1))
        workers.append(join_address(_LOOPBACK, settings.port))

    grpc_ports = [args.grpc_port + index if args.grpc_port else next(ports) for index in range(args.routers)]
    for index, (port, grpc_port) in enumerate(zip(http_ports, grpc_ports, strict=True)):
        fixed = {"port": port, "grpc_port": grpc_port, "workers": tuple(workers), "min_workers": len(plans)}
        services.append(
            _service("router", read_settings(RouterSettings, args, id=f"router-{index}", **shared, **fixed))
        )
    host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(args.host, args.host)
    urls = [f"{'https' if args.ssl_certfile else 'http'}://{join_address(host, port)}" for port in http_ports]
    return Layout(services, urls, [join_address(host, port) for port in grpc_ports], summary)


def _plan_workers(args: argparse.Namespace, gpus: int) -> list[_WorkerPlan]:
    flags = {role: getattr(args, f"{role}_args") for role in ROLES}
    ranks = {role: _ranks([*args.vllm_args, *flags[role]]) for role in ROLES}
    counts = worker_counts(gpus, {role: getattr(args, role) for role in ROLES}, ranks)
    if not sum(counts.values()):
        raise StartError("a cluster needs at least one worker")
    return [
        _WorkerPlan(role, f"{role}-{index}", list(flags[role]), ranks[role])
        for role in ROLES
        for index in range(counts[role])
    ]


def _ranks(arguments: Sequence[str]) -> int:
    """The devices of one worker."""
    ranks = 1
    for flags in _PARALLEL_SIZES:
        size = vllm_option(arguments, *flags) or "1"
        if not (size.isdecimal() and int(size)):
            raise StartError(f"{flags[0]} must be a whole number from 1, not {size!r}")
        ranks *= int(size)
    return ranks


def _share_gpus(args: argparse.Namespace, plans: Sequence[_WorkerPlan], gpus: Sequence[str], folder: Path) -> str:
    taken = seats(gpus, [plan.ranks for plan in plans])
    for plan, seat in zip(plans, taken, strict=True):
        plan.environment["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus)
        if seat.tenants == 1:
            continue
        plan.settings["load_locks"] = tuple(str(folder / f"gpu-{gpus.index(gpu)}.lock") for gpu in seat.gpus)
        # A role's own share stands. One for the whole cluster is for each GPU, and its workers divide it.
        whole = vllm_option(args.vllm_args, _MEMORY_FLAG) or _SHARED_GPU_MEMORY
        try:
            plan.flags.insert(0, f"{_MEMORY_FLAG}={float(whole) / seat.tenants:.3f}")
        except ValueError:
            raise StartError(f"{_MEMORY_FLAG} must be a number, not {whole!r}") from None
    used = len({gpu for seat in taken for gpu in seat.gpus})
    roles = Counter(plan.role for plan in plans)
    return f"{used} of {len(gpus)} GPUs, with {roles['context']} context and {roles['generation']} generation workers"


def _share_cores(args: argparse.Namespace, plans: Sequence[_WorkerPlan], weights: int) -> str:
    if vllm_option(args.vllm_args, "--dtype") in ("float32", "float"):
        weights *= 2
    # Besides its ranks, a parallel worker has a process that schedules.
    others = args.routers * args.processes + sum(plan.ranks for plan in plans if plan.ranks > 1)
    room = machine.cache_room(
        machine.free_memory(), weights + (args.kv_ram or 0), len(plans), others, args.kv_cache_size
    )
    cores = machine.usable_cores()
    for index, plan in enumerate(plans):
        own = share(cores, len(plans), max(plan.ranks, len(cores) // len(plans)))[index]
        plan.settings |= {"cpus": ",".join(own), "kv_cache_cap": min(room, args.kv_cache_cap)}
    return f"{len(cores)} CPU cores"


def _private_redis(services: list[Service], folder: Path, port: int) -> str | None:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        logger.warning(
            "No redis-server was found, so these are off: resumable requests, request records and stored responses. "
            "Install it, or give --redis"
        )
        return None
    password, config = secrets.token_hex(16), folder / "redis.conf"
    config.write_text(
        f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\nlogfile /dev/null\ndir "{folder}"\n'
        f"maxmemory {_REDIS_MEMORY}\nmaxmemory-policy volatile-lru\nhz 2\n"
    )
    services.append(Service("redis", [program, str(config)], stop_order=2))
    return f"redis://:{password}@{_LOOPBACK}:{port}"


def _service(
    command: str,
    settings: RouterSettings | WorkerSettings,
    environment: dict[str, str] | None = None,
    stop_order: int = 0,
) -> Service:
    """Settings travel in the environment, where other users cannot read the keys."""
    variables = {"BATON_CONFIG": "", **(environment or {})}  # the file is in the settings already
    for field in dataclasses.fields(settings):
        if field.metadata:
            value = getattr(settings, field.name)
            text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
            variables[variable_name(field.name)] = text
    argv = [sys.executable, "-m", "baton.cli", command, f"--id={settings.id}", *settings.vllm_args]
    return Service(settings.id or command, argv, variables, stop_order)
