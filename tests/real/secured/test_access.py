"""Keys and TLS on both fronts, and what the logs keep."""

import json
import re

import grpc
import httpx
import openai
import pytest

from baton.client import Client
from harness.cluster import MODEL
from harness.requests import chat, complete, saying

THOUGHT = "Here is my thought process: two and two. Here is my response: four"


@pytest.fixture
def client_of(cluster, trust):
    def client_of(key):
        http = httpx.Client(verify=trust, trust_env=False)
        return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=key, http_client=http, max_retries=0)

    return client_of


def test_http_needs_tls_and_a_key(cluster, client_of):
    assert client_of("key-of-ann").completions.create(model=MODEL, **complete()).choices[0].text
    with pytest.raises(openai.AuthenticationError):
        client_of("wrong").models.list()
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{cluster.url.replace('https', 'http')}/health", trust_env=False)
    assert cluster.http.get("/admin/cluster", headers={"Authorization": "Bearer key-of-ann"}).status_code == 403


def test_grpc_needs_tls_and_a_key(cluster, authority):
    def call(**options):
        with Client(cluster.grpc_address, **options) as client:
            return client.complete("Hello", max_tokens=3).usage.completion_tokens

    tls = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    assert call(credentials=tls, api_key="key-of-bob") > 0
    for options, code in (({"credentials": tls}, "UNAUTHENTICATED"), ({"api_key": "key-of-bob"}, "UNAVAILABLE")):
        with pytest.raises(grpc.RpcError) as caught:
            call(**options)
        assert caught.value.code().name == code


def test_a_caller_sees_only_its_own_responses(client_of):
    stored = client_of("key-of-ann").responses.create(model=MODEL, input="Hello", max_output_tokens=16)
    assert client_of("key-of-ann").responses.retrieve(stored.id).id == stored.id
    with pytest.raises(openai.NotFoundError):
        client_of("key-of-bob").responses.create(model=MODEL, input="And?", previous_response_id=stored.id)


def test_a_caller_hits_only_its_own_cache(handing_off):
    def cached_tokens(key, **fields):
        body, headers = complete(list(range(7000, 7300)), max_tokens=2, **fields), {"Authorization": f"Bearer {key}"}
        usage = handing_off.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens("key-of-ann"), cached_tokens("key-of-bob")] == [0, 0]
    assert cached_tokens("key-of-ann") >= 256
    assert cached_tokens("key-of-ann", cache_salt="narrower") == 0


def test_reasoning_is_told_from_the_answer(client_of):
    create, request = client_of("key-of-ann").chat.completions.create, chat("2 + 2?", model=MODEL, max_tokens=80)
    request["extra_body"] = saying(THOUGHT)
    message = create(**request).choices[0].message
    assert (message.reasoning.strip(), message.content.strip()) == ("two and two.", "four")
    deltas = [chunk.choices[0].delta for chunk in create(**request, stream=True)]
    assert "two and two." in "".join(getattr(delta, "reasoning", None) or "" for delta in deltas)
    assert "".join(delta.content or "" for delta in deltas).strip() == "four"


def test_two_processes_share_the_port_and_the_records(cluster, trust):
    routers = cluster.get("/admin/cluster")["routers"]
    assert len({router["pid"] for router in routers if router["url"] == cluster.url}) == 2
    owners = set()
    for _ in range(40):
        with httpx.Client(base_url=cluster.url, verify=trust, trust_env=False, headers=cluster.http.headers) as fresh:
            reply = fresh.post("/v1/completions", json=complete("Hi", max_tokens=1), timeout=60)
        owners.add(cluster.final_record(reply)["router"])
        if len(owners) == 2:
            break
    assert owners == {"router-0.0", "router-0.1"}


def test_the_log_is_json_with_a_static_caches_line_and_no_keys(cluster):
    cluster.post(complete(max_tokens=100, ignore_eos=True))
    cluster.http.post("/v1/completions", json=complete(structured_outputs={"regex": "a"}, allowed_token_ids=[5]))
    log = cluster.server.log.read_text()
    lines = (line for line in log.splitlines() if line and not line.startswith(("Baton is ready", "  curl")))
    messages = [json.loads(line)["message"] for line in lines]
    assert any(re.search(r"Cache usage static \d+\.\d% of 2\.\d MB$", message) for message in messages)
    assert "key-of" not in log
