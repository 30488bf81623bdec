"""The tests in this folder share one cluster, which each of them finds whole.

`cluster` places requests as Baton does by default. `handing_off` is the same cluster through a router that hands
every request off, for the tests of the hand-off.
"""

import pytest

from harness.cluster import baton_up
from tests.support.collector import Collector
from tests.support.second_router import router_that_hands_off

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
    flags = ["--generation=2", "--routers=2", "--status-seconds=0.5", "--kv-cache-cap=1GB", "--lease-seconds=4"]
    flags += [f"--kv-disk={kv_folder}", f"--otlp-traces-endpoint={collector.address}", *VLLM_FLAGS]
    with baton_up(tmp_path_factory.mktemp("shared"), *flags) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def shared_handing_off(shared_cluster, collector):
    with router_that_hands_off(shared_cluster, f"--otlp-traces-endpoint={collector.address}", *VLLM_FLAGS) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, shared_handing_off):
    shared_handing_off.wait_until_whole()
    shared_cluster.wait_until_whole()
    return shared_cluster


@pytest.fixture
def handing_off(cluster, shared_handing_off):
    return shared_handing_off
