"""Decides what `baton up` runs."""

import argparse
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.cli.crew import Crew
from baton.cli.flags import read_settings
from baton.cli.models import Model
from baton.cli.services import LOOPBACK, private_redis, service_of
from baton.cli.supervisor import Service
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address, listen
from baton.common.settings import RouterSettings


@dataclass(frozen=True)
class Layout:
    services: Sequence[Service]
    crew: Crew
    routers: Sequence[Service]
    urls: Sequence[str]
    grpc_addresses: Sequence[str]
    probe_sockets: Sequence[str]
    summary: str


def lay_out(args: argparse.Namespace, folder: Path, fetch_model: Callable[[Model], int]) -> Layout:
    if not 0 < args.port <= 65536 - args.routers:
        raise StartError(f"--port must be from 1 to {65536 - args.routers}")
    if args.uds and args.routers > 1:
        raise StartError("--uds is for one router")
    http_ports = range(args.port, args.port + args.routers)
    for port in () if args.uds else http_ports:
        listen(args.host, port).close()
    read_settings(RouterSettings, args)  # its mistakes show before any download
    taken = {*http_ports, *range(args.grpc_port, args.grpc_port + args.routers)} if args.grpc_port else {*http_ports}

    def ports(count: int) -> Iterator[int]:
        return iter([port for port in free_ports(count + len(taken)) if port not in taken][:count])

    services: list[Service] = []
    redis = args.redis or private_redis(services, folder, next(ports(1)))
    shared = {"redis": redis, "worker_token": args.worker_token or secrets.token_hex(16)}
    crew = Crew(args, folder, shared, fetch_model)
    summary = crew.start([Model.of(args.model, args.vllm_args, args, is_first=True), *args.add_model], ports)

    grpc_ports = list(range(args.grpc_port, args.grpc_port + args.routers) if args.grpc_port else ports(args.routers))
    routers: list[Service] = []
    probe_sockets: list[str] = []
    for index, (port, grpc_port) in enumerate(zip(http_ports, grpc_ports, strict=True)):
        probes = f"baton-{secrets.token_hex(8)}-"
        own = {"id": f"router-{index}", "port": port, "grpc_port": grpc_port, "probe_socket": probes}
        workers = {"workers_file": str(crew.addresses_file), "min_workers": len(crew.members), "worker_flags": "any"}
        routers.append(service_of("router", read_settings(RouterSettings, args, **shared, **own, **workers)))
        probe_sockets += (f"\0{probes}{process}" for process in range(args.processes))
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(args.host, args.host)
    places = ["localhost"] if args.uds else [join_address(host, port) for port in http_ports]
    urls = [f"{'https' if args.ssl_certfile else 'http'}://{place}" for place in places]
    grpc_addresses = [join_address(host, port) for port in grpc_ports]
    services += (*crew.members.values(), *routers)
    return Layout(services, crew, routers, urls, grpc_addresses, probe_sockets, summary)
