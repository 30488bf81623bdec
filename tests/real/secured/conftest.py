"""These tests share a cluster with keys, TLS all through, adapters, a reasoning parser and two processes.

Its model is tiny. `cluster` places requests by default, and `handing_off` is a router that hands each of them off.
"""

import ssl

import pytest
import trustme

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from harness.cluster import MODEL, baton_up
from tests.support.adapters import make_adapter, make_wide_adapter
from tests.support.certificates import write_cluster_tls
from tests.support.second_router import router_that_hands_off
from tests.support.tiny_models import build_chat_model

CACHE_BYTES = 70 * CPU_BLOCK_SIZE * 1024  # a token of this model takes 1,024 bytes


@pytest.fixture(scope="package")
def authority():
    return trustme.CA()


@pytest.fixture(scope="package")
def trust(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.fixture(scope="package")
def weights(tmp_path_factory):
    return build_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def adapters(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("adapters")
    alike = {name: make_adapter(weights, folder / name, seed) for seed, name in enumerate(("first", "second"))}
    return alike | {"wide": make_wide_adapter(weights, folder / "wide")}


@pytest.fixture(scope="package")
def router_flags(tmp_path_factory, authority, weights, adapters):
    folder = tmp_path_factory.mktemp("certificates")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    return (
        *(f"--model={weights}", f"--served-model-name={MODEL}", "--dtype=float32", "--max-model-len=2048"),
        *("--api-key", "key-of-ann", "key-of-bob", "--admin-key=key-of-root", "--log-format=json"),
        *(f"--ssl-certfile={pem}", f"--ssl-keyfile={pem}"),
        f"--cluster-tls={write_cluster_tls(folder / 'cluster', authority)}",
        *("--enable-lora", "--max-loras=2", f"--lora-modules=first={adapters['first']}"),
        *("--reasoning-parser=granite", "--structured-outputs-config.enable_in_reasoning=true"),
        '--reasoning-config={"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}',
        "--enable-per-request-metrics",
    )


@pytest.fixture(scope="package")
def as_root(trust):
    return {"verify": trust, "headers": {"Authorization": "Bearer key-of-root"}}


@pytest.fixture(scope="package")
def secured_cluster(tmp_path_factory, router_flags, as_root):
    flags = "--processes=2", f"--kv-cache-size={CACHE_BYTES}", "--status-seconds=0.1", *router_flags
    with baton_up(tmp_path_factory.mktemp("secured"), *flags, http=as_root) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def secured_handing_off(secured_cluster, router_flags, as_root):
    with router_that_hands_off(secured_cluster, *router_flags, http=as_root) as cluster:
        yield cluster


@pytest.fixture
def cluster(secured_cluster, secured_handing_off):
    secured_handing_off.wait_until_whole()
    secured_cluster.wait_until_whole()
    return secured_cluster


@pytest.fixture
def handing_off(cluster, secured_handing_off):
    return secured_handing_off
