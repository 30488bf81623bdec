"""Every flag of `vllm serve` works, or is refused by name."""

import argparse
import asyncio
import dataclasses
import importlib.metadata
from unittest.mock import patch

import grpc
import httpx
import pytest

from baton.cli.main import parse
from baton.cli.router import load_api
from baton.common.errors import StartError
from baton.common.settings import RouterSettings
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub
from baton.vllm_forms.flag_support import ALWAYS_SO, NEED_TRUST, OWN_SETTINGS, REFUSED, REFUSED_IF_GIVEN
from harness.scripted import MODEL
from tests.support.stack import api_layer, completion, until

pytestmark = pytest.mark.thorough

# These are read only while serving, or with another flag.
READ_LATER = {"max_log_len", "sse_keep_alive_interval", "enable_tokenizer_info_endpoint"}


@pytest.fixture(scope="module")
def arguments():
    api_layer()
    from baton.vllm_forms import arguments

    return arguments


def test_every_flag_is_read_by_something_or_is_refused(arguments):
    from vllm.engine.arg_utils import AsyncEngineArgs

    read = set()

    class Watched(argparse.Namespace):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    defaults = vars(arguments.parse_vllm_arguments(RouterSettings()))
    with patch("baton.frontend.layer.parse_vllm_arguments", lambda *_: Watched(**defaults)):
        load_api(RouterSettings(), MODEL, None)
    for_the_engine = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    refused_if_given = {flag[2:].replace("-", "_") for flag in REFUSED_IF_GIVEN}
    known = {*read, *READ_LATER, *for_the_engine, *OWN_SETTINGS, *ALWAYS_SO, *REFUSED, *refused_if_given}
    known |= {"model_tag", "headless"}
    flags = {action.dest for action in arguments._parser()._actions} - {"help"}
    assert flags - known == set()
    assert {*REFUSED, *ALWAYS_SO, *NEED_TRUST, *READ_LATER} <= flags


@pytest.mark.parametrize(
    "flags",
    ["--api-server-count=2", "-dpn 2", "--h11-max-header-count=5", "--max-num-queued-reqs=5",
     "--mm-processor-cache-gb=2", *REFUSED_IF_GIVEN],
)  # fmt: skip
def test_a_refusal_names_the_flag(arguments, flags):
    name = flags.partition("=")[0].replace("-dpn 2", "--data-parallel-rank")
    with pytest.raises(StartError, match=f"{name}\\b.*: "):
        arguments.parse_vllm_arguments(RouterSettings(vllm_args=tuple(flags.split())))


def test_a_worker_keeps_its_hub_token_to_itself(arguments, monkeypatch):
    monkeypatch.setenv("BATON_HF_TOKEN", "secret")
    monkeypatch.setenv("BATON_MAX_MODEL_LEN", "99")
    flags = arguments.shared_flags(RouterSettings(vllm_args=("--hf_token", "secret", "--dtype", "half")))
    assert flags == ["--max-model-len=99", "--dtype", "half"]


async def test_version_load_and_docs(front, capsys):
    with pytest.raises(SystemExit):
        parse(["--version"])
    found = (await front.http.get("/version")).json()
    assert capsys.readouterr().out == f"baton {importlib.metadata.version('baton')}, vLLM {found['version']}\n"
    assert (found["version"][:4], found["baton"]) == ("0.32", importlib.metadata.version("baton"))
    async with front.stream(completion(10**5)), front.stream(completion(10**5, service_tier="flex")):
        assert (await front.http.get("/load")).json() == {"server_load": 1}
    assert "/openapi.json" in (await front.http.get("/docs")).text
    assert {"/v1/chat/completions", "/v1/embeddings"} <= (await front.http.get("/openapi.json")).json()["paths"].keys()


async def test_the_flags_of_vllms_server(stack, tmp_path):
    flags = [f"--middleware=tests.support.middleware.{name}" for name in ("turn_away", "Shout")]
    flags += ["--enable-tokenizer-info-endpoint", "--scheduling-policy=fcfs", "--disable-log-stats"]
    worker = await stack.add_worker("generation")
    front = await stack.add_router(vllm_args=tuple(flags), uds=str(tmp_path / "socket"), root_path="/llm/")
    transport = httpx.AsyncHTTPTransport(uds=str(tmp_path / "socket"))
    front.http = await stack.enter_async_context(httpx.AsyncClient(base_url="http://router", transport=transport))

    for path in ("/v1/completions", "/llm/v1/completions"):
        async with front.stream({"prompt": "Hello", "max_tokens": 20}, path) as (_, events):
            assert {event.data["id"][:5] async for event in events if isinstance(event.data, dict)} == {"CMPL-"}
    assert "/llm/openapi.json" in (await front.http.get("/llm/docs")).text
    assert "tokenizer_class" in (await front.http.get("/tokenizer_info")).json()
    assert "vllm:" not in (await front.http.get("/metrics")).text
    async with front.stream(completion(10**5, priority=-5)):
        await until(lambda: worker.engine.jobs)
        assert [job.submit.job.log.priority for job in worker.engine.jobs.values()] == [0]

    assert (await front.http.get("/v1/models", headers={"x-turn-away": "1"})).status_code == 403
    async with grpc.aio.insecure_channel(front.grpc_address) as channel:
        stub = InferenceServiceStub(channel)
        assert (await stub.Complete(pb.CompleteRequest(prompt={"text": "Hello"}))).id.startswith("CMPL-")
        with pytest.raises(grpc.aio.AioRpcError, match="turned away"):
            await stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=[("x-turn-away", "1")])


async def test_a_middleware_that_cannot_be_imported_stops_the_start():
    with pytest.raises(StartError, match=r"cannot import --middleware no\.such"):
        await asyncio.to_thread(api_layer, MODEL, None, ("--middleware=no.such",))
