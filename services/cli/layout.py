"""Decides what `baton up` runs: each service's ports, devices and settings."""

import argparse
import dataclasses
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.cli import machine
from baton.cli.flags import read_settings
from baton.cli.supervisor import Service
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address, listen
from baton.common.settings import RouterSettings, WorkerSettings

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Layout:
    services: Sequence[Service]
    urls: Sequence[str]
    grpc_addresses: Sequence[str]
    summary: str


def vllm_option(args: argparse.Namespace, *flags: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        *flags, *(f"--{flag[2:].replace('-', '_')}" for flag in flags[:1] if "-" in flag[2:]), dest="it"
    )
    value: str | None = parser.parse_known_args(args.vllm_args)[0].it
    return value or os.environ.get(variable_name(flags[0]))


def lay_out(args: argparse.Namespace, folder: Path, fetch_model: Callable[[], int]) -> Layout:
    if not 0 < args.port <= 65536 - args.routers:
        raise StartError(f"--port must be from 1 to {65536 - args.routers}")
    http_ports = range(args.port, args.port + args.routers)
    for port in http_ports:
        listen(args.host, port).close()
    roles = [("context", index) for index in range(args.context)]
    roles += [("generation", index) for index in range(args.generation)]
    devices, summary = _devices(args, len(roles), fetch_model())
    ports = iter(port for port in free_ports(3 * len(roles) + 2 * args.routers + 1) if port not in http_ports)

    services: list[Service] = []
    redis = args.redis or _private_redis(services, folder, next(ports))
    shared = {"redis": redis, "worker_token": args.worker_token or secrets.token_hex(16)}
    workers = []
    for (role, index), (own, environment) in zip(roles, devices, strict=True):
        own_ports = {name: next(ports) for name in ("port", "http_port", "kv_port")}
        settings = read_settings(
            WorkerSettings, args, id=f"{role}-{index}", host=_LOOPBACK, **shared, **own_ports, **own
        )
        services.append(_service(role, settings, environment, stop_order=1))
        workers.append(join_address(_LOOPBACK, settings.port))

    grpc_ports = [args.grpc_port + index if args.grpc_port else next(ports) for index in range(args.routers)]
    for index, (port, grpc_port) in enumerate(zip(http_ports, grpc_ports, strict=True)):
        fixed = {"port": port, "grpc_port": grpc_port, "workers": tuple(workers), "min_workers": len(roles)}
        services.append(
            _service("router", read_settings(RouterSettings, args, id=f"router-{index}", **shared, **fixed))
        )
    host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(args.host, args.host)
    urls = [f"{'https' if args.ssl_certfile else 'http'}://{join_address(host, port)}" for port in http_ports]
    return Layout(services, urls, [join_address(host, port) for port in grpc_ports], summary)


def _devices(
    args: argparse.Namespace, workers: int, weights: int
) -> tuple[list[tuple[dict[str, Any], dict[str, str]]], str]:
    """Each worker's own settings and environment, and a few words on them."""
    if gpus := machine.visible_gpus():
        each = int(vllm_option(args, "--tensor-parallel-size", "-tp") or 1)
        if each > len(gpus):
            raise StartError(f"--tensor-parallel-size {each} needs that many GPUs, and {len(gpus)} are visible")
        tenants = -(-workers * each // len(gpus))
        memory = {"BATON_GPU_MEMORY_UTILIZATION": f"{0.85 / tenants:.3f}"} if tenants > 1 else {}
        shares = machine.share(gpus, workers, each)
        return [({}, {"CUDA_VISIBLE_DEVICES": ",".join(own), **memory}) for own in shares], f"{len(gpus)} GPUs"
    if vllm_option(args, "--dtype") in ("float32", "float"):
        weights *= 2
    room = machine.cache_room(
        machine.free_memory(), weights, workers, args.routers * args.processes, args.kv_cache_size
    )
    cores, cap = machine.usable_cores(), min(room, args.kv_cache_cap)
    shares = machine.share(cores, workers)
    return [({"cpus": ",".join(own), "kv_cache_cap": cap}, {}) for own in shares], f"{len(cores)} CPU cores"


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
    variables = dict(environment or {})
    for field in dataclasses.fields(settings):
        if field.metadata:
            value = getattr(settings, field.name)
            text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
            variables[variable_name(field.name)] = text
    argv = [sys.executable, "-m", "baton.cli", command, f"--id={settings.id}", *settings.vllm_args]
    return Service(settings.id or command, argv, variables, stop_order)
