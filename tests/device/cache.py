"""Holds what a router believes of a real worker's cache against what the worker's engine does."""

import contextlib
import time
from collections.abc import Iterator

import grpc
import psutil

from baton.common.rpc import worker_metadata
from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.prefix_index import PrefixIndex
from baton.v1.worker_pb2 import WatchRequest, WatchResponse
from baton.v1.worker_pb2_grpc import WorkerServiceStub
from harness.cluster import Cluster
from tests.device.answers import prompt, request
from tests.support.hashes import block_hashes


@contextlib.contextmanager
def _reports(cluster: Cluster, worker_id: str) -> Iterator[Iterator[WatchResponse]]:
    worker = cluster.workers()[worker_id]
    metadata = worker_metadata(psutil.Process(worker["pid"]).environ()["BATON_WORKER_TOKEN"])
    with grpc.insecure_channel(worker["address"]) as channel:
        yield WorkerServiceStub(channel).Watch(WatchRequest(router_id="test"), 120, metadata)


def hits(cluster: Cluster, block: int) -> list[tuple[int, int]]:
    """The cached tokens that a router expects and that the engine finds: in a next turn, and in forks of a prompt."""
    history, found = prompt(5 * block + 9), []
    for tokens in (
        history,
        history + prompt(block),
        history[: 4 * block] + prompt(8),
        history[: 2 * block] + prompt(9),
    ):
        cluster.wait_until_nothing_is_held()
        with _reports(cluster, "context-0") as reports:
            report, index = next(reports), PrefixIndex()
        index.store(0, report.cache_events.stored)
        shape = CacheShape.of(report.info)
        expected = index.match(block_hashes(tokens[:-1], shape.block_size), shape.hit_blocks).blocks(0)
        record = cluster.record(cluster.post(request(tokens, 2)))
        found.append((expected * shape.block_size, record["cached_tokens"] - record["restored_tokens"]))
    return found


def room(cluster: Cluster, prompt_tokens: int) -> tuple[int, int]:
    """The cache tokens that a router counts for a stream that has just begun, and those that it takes."""
    cluster.wait_until_nothing_is_held()
    with _reports(cluster, "generation-0") as reports, cluster.stream(request(prompt(prompt_tokens), 500)):
        deadline = time.monotonic() + 60
        report = next(each for each in reports if each.stats.running or time.monotonic() > deadline)
    return CacheShape.of(report.info).room(prompt_tokens, 1), report.stats.kv_used_tokens
