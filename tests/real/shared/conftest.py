"""The tests in this folder share one cluster, which each of them finds whole."""

import pytest

from harness.cluster import baton_up
from tests.support.collector import Collector

VLLM_FLAGS = ("--dtype=float32", "--max-model-len=2048", "--enable-auto-tool-choice", "--tool-call-parser=hermes")


@pytest.fixture(scope="package")
def vllm_flags():
    return VLLM_FLAGS


@pytest.fixture(scope="package")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)


@pytest.fixture(scope="package")
def kv_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory, collector, kv_folder):
    flags = ["--generation=2", "--routers=2", "--disaggregate=always", "--status-seconds=0.5", "--kv-cache-cap=1GB"]
    flags += [f"--otlp-traces-endpoint={collector.address}", "--lease-seconds=4", *VLLM_FLAGS]
    with baton_up(tmp_path_factory.mktemp("shared"), f"--kv-disk={kv_folder}", *flags) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.wait_until_whole()
    return shared_cluster
