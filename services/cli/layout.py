"""Decides what `baton up` runs."""

import argparse
import secrets
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.cli.checkpoint import Checkpoint
from baton.cli.control import ClusterInfo
from baton.cli.data_dir import DataDir
from baton.cli.flags import read_settings
from baton.cli.local_workers import LocalWorkers
from baton.cli.models import Model
from baton.cli.private_redis import private_redis
from baton.cli.releases import Releases
from baton.cli.services import LOOPBACK, service_of
from baton.cli.supervisor import Service
from baton.common.environment import variable_name
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address, listen, resolve
from baton.common.settings import RouterSettings


@dataclass(frozen=True)
class Layout:
    services: Sequence[Service]
    workers: LocalWorkers
    releases: Releases
    routers: Sequence[Service]
    http_ports: Sequence[int]
    urls: Sequence[str]
    grpc_addresses: Sequence[str]
    probe_sockets: Sequence[str]
    info: ClusterInfo


def lay_out(args: argparse.Namespace, data: DataDir, inspect: Callable[[Model], Checkpoint]) -> Layout:
    """Plans every service, without downloading weights or starting anything."""
    if not 0 < args.port <= 65536 - args.routers:
        raise StartError(f"--port must be from 1 to {65536 - args.routers}")
    if args.uds and args.routers > 1:
        raise StartError("--uds is for one router")
    http_ports = range(args.port, args.port + args.routers)
    for port in () if args.uds or args.dry_run else http_ports:
        listen(args.host, port).close()
    read_settings(RouterSettings, args)  # its mistakes show before any download
    given_grpc_ports = range(args.grpc_port, args.grpc_port + args.routers) if args.grpc_port else ()
    reserved = {*http_ports, *given_grpc_ports}
    grpc_ports = given_grpc_ports or free_ports(args.routers, reserved)

    services: list[Service] = []
    redis = args.redis
    if not redis and (private := private_redis(data, *free_ports(1, reserved))):
        services, redis = [private[0]], private[1]
    shared = {"redis": redis, "worker_token": args.worker_token or secrets.token_hex(16)}
    workers = LocalWorkers(args, data.run, shared | {"calibration_dir": str(data.calibration)}, inspect, reserved)
    releases = Releases(data.path)
    for model in (Model.of(args.model, args.vllm_args, args, is_first=True), *args.add_model):
        workers.add_model(releases.take(model))
    workers.plan_start()

    # An admin key would close the admin routes of a cluster that is meant to be open.
    admin_key = args.admin_key or (data.admin_key() if args.api_key or args.keys else None)
    of_routers = shared | {
        "admin_key": admin_key,
        "worker_flags": "any",
        "file_store": args.file_store or str(data.files),
    }
    of_routers |= {"workers_file": str(workers.addresses_file), "min_workers": len(workers.worker_ids)}
    of_routers |= {"traffic_file": str(workers.traffic_file), "vllm_args": ()}
    routers: list[Service] = []
    probe_sockets: list[str] = []
    for index, (port, grpc_port) in enumerate(zip(http_ports, grpc_ports, strict=True)):
        probes = f"baton-{secrets.token_hex(8)}-"
        own = {"id": f"router-{index}", "port": port, "grpc_port": grpc_port, "probe_socket": probes}
        routers.append(service_of("router", read_settings(RouterSettings, args, **of_routers, **own)))
        probe_sockets += (f"\0{probes}{process}" for process in range(args.processes))
    describe_to_routers(workers.first_model, routers)
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(args.host, args.host)
    places = ["localhost"] if args.uds else [join_address(host, port) for port in http_ports]
    info = ClusterInfo(
        "https" if args.ssl_certfile else "http", None if args.uds else str(resolve(args.host)), admin_key
    )
    urls = [f"{info.scheme}://{place}" for place in places]
    grpc_addresses = [join_address(host, port) for port in grpc_ports]
    services += (*workers.services.values(), *routers)
    return Layout(services, workers, releases, routers, http_ports, urls, grpc_addresses, probe_sockets, info)


def describe_to_routers(model: Model, routers: Sequence[Service]) -> None:
    """Sets the model that the routers load when they start, or start again."""
    settings = {"model": model.name, "model_args": shlex.join(model.flags)}
    settings |= {"rollout": model.rollout or "", "lineage": model.lineage}
    for router in routers:
        router.environment = {**router.environment, **{variable_name(name): text for name, text in settings.items()}}
