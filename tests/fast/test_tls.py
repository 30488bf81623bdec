"""Mutual TLS inside the cluster and at its front, and certificates that change."""

import asyncio
import ssl

import grpc
import httpx
import pytest
import trustme

from baton.client import Client
from baton.common.errors import StartError
from baton.common.tls import Certificates
from baton.v1.worker_pb2 import WakeRequest
from baton.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.certificates import write_cluster_tls
from tests.support.stack import Stack, completion, until


async def handed_off(front):
    reply = (await front.http.post("/v1/completions", json=completion())).raise_for_status()
    return (await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")).json()["transferred_tokens"] > 0


async def wake(address, authority, certificate):
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()) if certificate else ()
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)
    async with grpc.aio.secure_channel(address, credentials, [("grpc.ssl_target_name_override", "baton")]) as channel:
        await WorkerServiceStub(channel).Wake(WakeRequest(), timeout=5)


async def test_workers_take_only_the_clusters_certificates_which_rotate_without_a_restart(redis, tmp_path, caplog):
    old, new = trustme.CA(), trustme.CA()
    async with Stack(redis.url, cluster_tls=write_cluster_tls(tmp_path, old)) as stack:
        front = await stack.start(disaggregate="always")
        context, generation = stack.workers
        address = f"127.0.0.1:{context.worker.settings.port}"
        assert await handed_off(front)
        await wake(address, old, old.issue_cert("baton"))
        for certificate in (None, new.issue_cert("baton")):
            with pytest.raises(grpc.aio.AioRpcError):
                await wake(address, old, certificate)

        (tmp_path / "tls.key").write_bytes(new.private_key_pem.bytes())  # half a rotation
        await wake(address, old, old.issue_cert("baton"))
        assert "Keeping the old certificates" in caplog.text

        write_cluster_tls(tmp_path, new)
        await wake(address, new, new.issue_cert("baton"))
        with pytest.raises(grpc.aio.AioRpcError):
            await wake(address, new, old.issue_cert("baton"))
        context.life.cancel()
        await asyncio.wait([context.life])
        await stack.add_worker("context", port=context.worker.settings.port)
        await until(
            lambda: {each.id for each in front.router.pool.fleet.usable.values()} == {"context-2", "generation-1"}
        )
        assert await handed_off(front)
        assert not generation.life.done()


async def test_a_router_says_when_a_workers_certificates_are_anothers(stack, tmp_path, caplog):
    await stack.add_worker("generation", cluster_tls=write_cluster_tls(tmp_path / "theirs", trustme.CA()))
    front = await stack.add_router(wait=False, cluster_tls=write_cluster_tls(tmp_path / "ours", trustme.CA()))
    await until(lambda: "--cluster-tls does not fit" in caplog.text)
    assert not front.router.pool.fleet.usable


def test_missing_files_are_named(tmp_path):
    with pytest.raises(StartError, match=r"cannot use --cluster-tls .*ca\.crt"):
        Certificates.of_cluster(str(tmp_path))


async def test_both_fronts_can_require_a_clients_certificate_and_follow_a_new_one_of_their_own(stack, tmp_path):
    old, new, clients = trustme.CA(), trustme.CA(), trustme.CA()
    pem, own = tmp_path / "server.pem", clients.issue_cert("client")
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    tls = {"ssl_certfile": str(pem), "ssl_keyfile": str(pem), "ssl_ca_certs": str(tmp_path / "clients.pem")}
    front = await stack.start(**tls, ssl_cert_reqs=2)

    def call_both(authority, certificate):
        context, outcomes = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), []
        authority.configure_trust(context)
        if certificate:
            certificate.configure_cert(context)
        pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()) if certificate else ()
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)
        with Client(front.grpc_address, credentials=credentials) as client:
            for call in (
                lambda: httpx.get(f"{front.router.url}/health", verify=context, trust_env=False),
                client.model_info,
            ):
                try:
                    outcomes.append(bool(call()))
                except (httpx.TransportError, grpc.RpcError):
                    outcomes.append(False)
        return outcomes

    assert await asyncio.to_thread(call_both, old, own) == [True, True]
    assert await asyncio.to_thread(call_both, old, None) == [False, False]
    new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    async with asyncio.timeout(10):
        while await asyncio.to_thread(call_both, new, own) != [True, True]:
            pass
