"""What a cluster with keys shows to a caller that has none, after real requests."""

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.requests import complete


def test_metrics_name_no_key_to_a_stranger(cluster, trust):
    # One connection reaches one of the router's processes.
    with httpx.Client(base_url=cluster.url, verify=trust, trust_env=False, timeout=60) as http:
        http.post(
            "/v1/completions", json=complete(max_tokens=1), headers={"x-api-key": "key-of-ann"}
        ).raise_for_status()
        keys = ("", "key-of-bob", "key-of-ann", "key-of-root")
        texts = [http.get("/metrics", headers={"x-api-key": key}).raise_for_status().text for key in keys]
        assert ['key="api-key-1"' in text for text in texts] == [False, False, True, True]
        for worker in cluster.workers():
            assert "api-key-1" not in http.get(f"{cluster.worker_url(worker)}/metrics").raise_for_status().text


async def test_grpc_refuses_a_stranger_before_its_message_and_tells_it_the_health(cluster, authority):
    tls = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    async with grpc.aio.secure_channel(cluster.grpc_address, tls) as channel:
        silent = channel.stream_unary("/baton.v1.InferenceService/Complete")(timeout=10)
        assert await silent.code() == grpc.StatusCode.UNAUTHENTICATED
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert health.status == health.SERVING
