"""Lets one cluster serve both the tests of the default placement and those of the hand-off."""

import contextlib
import copy
from collections.abc import Iterator

import psutil

from baton.common.network import free_ports
from harness.cluster import START_SECONDS, Api, Cluster
from harness.programs import ENVIRONMENT, serving


@contextlib.contextmanager
def router_that_hands_off(cluster: Cluster, *flags: str, http: dict | None = None) -> Iterator[Cluster]:
    """Adds a router with --disaggregate=always, and yields the cluster as a client of that router sees it."""
    workers = cluster.workers()
    of_a_worker = psutil.Process(workers["context-0"]["pid"]).environ()
    variables = ENVIRONMENT | {name: of_a_worker[name] for name in ("BATON_REDIS", "BATON_WORKER_TOKEN")}
    port, grpc_port = free_ports(2)
    flags += "--id=handing-off", "--disaggregate=always", f"--min-workers={len(workers)}"
    flags += f"--port={port}", f"--grpc-port={grpc_port}"
    with serving(cluster.server.log.with_name("handing-off.log"), "baton", "router", *flags, env=variables) as server:
        router = Api(f"{cluster.url.rpartition(':')[0]}:{port}", **http or {})
        server.wait_until(router.is_healthy, "the router is ready", START_SECONDS)
        view = copy.copy(cluster)
        view.routers, view.url, view.http = [router], router.url, router.http
        view.grpc_address = f"127.0.0.1:{grpc_port}"
        yield view
