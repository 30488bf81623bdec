"""What a caller without the right key can learn from a router or a worker, or make it hold."""

import asyncio
import contextlib
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from rich.console import Console

from baton.cli.status import render
from baton.common.network import free_ports
from baton.router.front.http import auth
from tests.support.stack import Stack, completion, until

pytestmark = pytest.mark.thorough

KEYS = "- {name: mergers, key: m}\n- {name: layoffs, key: l}\n- {name: ops, key: o, admin: true}\n"
CODES = grpc.StatusCode


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
async def guarded(redis, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    async with Stack(redis.url, worker_token="token") as stack:
        worker = (await stack.add_worker("generation")).worker
        yield await stack.add_router(keys=str(keys), metrics_port=free_ports(1)[0]), worker.settings


async def test_a_teams_name_shows_only_to_itself_and_to_admins(guarded):
    front, worker = guarded
    for key in "ml":
        assert (await front.http.post("/v1/completions", json=completion(), headers=bearer(key))).is_success

    async def teams(url, key=None):
        reply = (await front.http.get(url, headers=bearer(key))).raise_for_status()
        return set(re.findall("mergers|layoffs", reply.text))

    own_port = f"http://127.0.0.1:{front.router.settings.metrics_port}"
    for url in ("/metrics", f"{own_port}/metrics", f"{own_port}/"):
        shown = [await teams(url, key) for key in (None, "wrong", "m", "o")]
        assert shown == [set(), set(), {"mergers"}, {"mergers", "layoffs"}]
    for url in ("/health", "/load", "/version", "/openapi.json", f"http://127.0.0.1:{worker.http_port}/metrics"):
        assert await teams(url) == set()


@pytest.mark.parametrize(
    ("port", "method", "code"),
    [
        ("router", "/baton.v1.InferenceService/Complete", CODES.UNAUTHENTICATED),
        ("router", "/baton.v1.InferenceService/Cancel", CODES.UNAUTHENTICATED),
        ("router", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", CODES.UNAUTHENTICATED),
        ("router", "/no.Such/Method", CODES.UNAUTHENTICATED),
        ("router", "/grpc.health.v1.Health/Check", CODES.OK),
        ("worker", "/baton.v1.WorkerService/LoadAdapter", CODES.UNAUTHENTICATED),
        ("worker", "/grpc.health.v1.Health/Watch", CODES.UNAUTHENTICATED),
        ("worker", "/grpc.health.v1.Health/Check", CODES.OK),
    ],
)
@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"), ("baton-worker-token", "wrong"))])
async def test_grpc_answers_a_stranger_without_waiting_for_a_message(guarded, port, method, code, metadata):
    front, worker = guarded
    async with grpc.aio.insecure_channel(
        front.grpc_address if port == "router" else f"127.0.0.1:{worker.port}"
    ) as channel:
        call = channel.stream_stream(method)(metadata=metadata, timeout=10)
        with contextlib.suppress(grpc.aio.AioRpcError):
            await call.read()
        assert await call.code() == code


async def test_a_strangers_open_watches_hold_little_of_what_it_sends(guarded):
    message = bytes(1 << 20)
    async with grpc.aio.insecure_channel(guarded[0].grpc_address) as channel:
        calls = [channel.stream_stream("/grpc.health.v1.Health/Watch")(timeout=10) for _ in range(4)]
        writes = [asyncio.create_task(call.write(message)) for call in calls]
        assert all([await call.read() for call in calls])
        done, _ = await asyncio.wait(writes, timeout=0.2)
        assert not done, "flow control holds the messages back"
        for call in calls:
            call.cancel()
        await asyncio.gather(*writes, return_exceptions=True)


async def test_health_needs_no_key_and_reflection_works_with_one(guarded):
    async with grpc.aio.insecure_channel(guarded[0].grpc_address) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        async for watched in health.Watch(request, timeout=5):
            if watched.status == watched.SERVING:
                break
        assert (await health.Check(request)).status == watched.SERVING
        listing = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            [reflection_pb2.ServerReflectionRequest(list_services="")], metadata=[("x-api-key", "m")]
        )
        assert "baton.v1.InferenceService" in str(await listing.read())


async def test_a_keys_file_that_fails_to_load_shows_for_its_router_until_it_is_mended(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "_REREAD_SECONDS", 0.01)
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    await stack.add_worker("generation")
    broken, asked = await stack.add_router(id="broken", keys=str(keys)), await stack.add_router()

    async def shown(has_problem):
        def problems():
            return [bool(each.activity["keys_problem"]) for each in asked.router.routers if each.id == "broken"]

        await until(lambda: problems() == [has_problem])
        with (console := Console(width=300)).capture() as capture:
            console.print(render((await asked.http.get("/admin/cluster")).json()))
        gauges = [(await front.http.get("/metrics")).text for front in (broken, asked)]
        return capture.get(), [re.search(r"^baton_keys_file_ok (.*)", each, re.MULTILINE)[1] for each in gauges]

    keys.write_text("- {name: a}")
    status, gauges = await shown(True)
    assert (f"broken keeps its old keys: --keys {keys}, line 1" in status, gauges) == (True, ["0.0", "1.0"])
    keys.write_text("[]")
    status, gauges = await shown(False)
    assert ("old keys" in status, gauges) == (False, ["1.0", "1.0"])
    assert (await broken.http.get("/v1/models", headers=bearer("m"))).status_code == 401
