"""These tests share a cluster with keys, TLS all through, adapters, a reasoning parser and two processes."""

import ssl

import pytest
import trustme

from harness.cluster import baton_up
from tests.support.adapters import make_adapter, make_wide_adapter
from tests.support.certificates import write_cluster_tls


@pytest.fixture(scope="package")
def authority():
    return trustme.CA()


@pytest.fixture(scope="package")
def trust(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.fixture(scope="package")
def adapters(tmp_path_factory):
    alike = {name: make_adapter(tmp_path_factory.mktemp(name), seed) for seed, name in enumerate(("first", "second"))}
    return alike | {"wide": make_wide_adapter(tmp_path_factory.mktemp("wide"))}


@pytest.fixture(scope="package")
def secured_cluster(tmp_path_factory, authority, trust, adapters):
    folder = tmp_path_factory.mktemp("secured")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    flags = [
        *("--api-key", "key-of-ann", "key-of-bob", "--admin-key=key-of-root"),
        *(f"--ssl-certfile={pem}", f"--ssl-keyfile={pem}", "--processes=2", "--disaggregate=always"),
        f"--cluster-tls={write_cluster_tls(folder / 'cluster', authority)}",
        *("--kv-cache-size=256MB", "--status-seconds=0.5", "--log-format=json", "--max-model-len=2048"),
        *("--dtype=float32", "--enable-lora", "--max-loras=2", f"--lora-modules=first={adapters['first']}"),
        *("--reasoning-parser=granite", "--structured-outputs-config.enable_in_reasoning=true"),
        *(
            '--reasoning-config={"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}',
            "--enable-per-request-metrics",
        ),
    ]
    with baton_up(
        folder, *flags, http={"verify": trust, "headers": {"Authorization": "Bearer key-of-root"}}
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(secured_cluster):
    secured_cluster.wait_until_whole()
    return secured_cluster
