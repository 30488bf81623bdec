"""The chart's own commands and variables, each service on a host of its own. Needs root, for the namespaces."""

import contextlib
import json
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.cli.download import fetch_model
from tests.deploy.chart import CPU_TRIAL, render
from tests.deploy.installation import Installation
from tests.deploy.kubelet import Pod
from tests.deploy.network import Network
from tests.support.tiny_models import build_chat_model

pytestmark = pytest.mark.root

API_KEY, ADMIN_KEY = "client-key", "admin-key"
VALUES = {
    "modelArgs": ["--dtype=float32"],  # many CPUs only emulate the model's bfloat16
    "env": [{"name": "UCX_TLS", "value": "tcp"}],
    "secrets": {
        "apiKeys": ["another", API_KEY],
        "adminKey": ADMIN_KEY,
        "workerToken": "worker-token",
        "redisPassword": "redis-password",
    },
    "router": {"args": ["--disaggregate=always"]},
}
PROMPT_TOKENS = 140  # more than a block
ENDLESS = 8000
PAUSE_SECONDS = 4


@contextlib.contextmanager
def installed(logs: Path, family: str) -> Iterator[Installation]:
    release = render(CPU_TRIAL, **VALUES)
    fetch_model(release.flag("router", "--model"), None)
    with (
        Network() as network,
        network.add_host().entered(),
        Installation(release, network, API_KEY, ADMIN_KEY, logs) as installation,
    ):
        installation.family = family
        installation.start()
        yield installation


@pytest.fixture(scope="module")
def other_model(tmp_path_factory) -> Path:
    return build_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def installation(tmp_path_factory, other_model) -> Iterator[Installation]:
    """The other model is built first, since transformers would retry the hub for long from one of these hosts."""
    with installed(tmp_path_factory.mktemp("pods"), "ipv4") as installation:
        yield installation


class Completion:
    """One streamed request with a prompt that no cache holds."""

    def __init__(self, installation: Installation, max_tokens: int) -> None:
        self.id = ""
        self.tokens = 0
        self._installation = installation
        self._max_tokens = max_tokens

    def read(self, leave: threading.Event | None = None) -> "Completion":
        """Raises unless the stream is whole, or is left early on request."""
        body = {
            "model": self._installation.model,
            "prompt": random.choices(range(1000, 2000), k=PROMPT_TOKENS),
            "max_tokens": self._max_tokens,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
        }
        with self._installation.http.stream("POST", f"{self._installation.url}/v1/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            self.id = reply.headers["X-Request-Id"]
            for line in reply.iter_lines():
                if leave and leave.is_set():
                    return self
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    assert "error" not in chunk, chunk
                    self.tokens += sum(len(choice["token_ids"] or ()) for choice in chunk["choices"])
        assert self.tokens == self._max_tokens
        return self

    def record(self) -> dict:
        """The request's record, once it has ended."""

        def fetch() -> dict:
            return self._installation.http.get(f"{self._installation.url}/v1/requests/{self.id}").json()

        router = self._installation.pods["router"].server
        router.wait_until(lambda: fetch().get("state") in ("finished", "cancelled", "failed"), "the request ends")
        return fetch()


class Load:
    """Clients that send one request after another. Any failure of theirs fails the next wait."""

    def __init__(self, installation: Installation, pool: ThreadPoolExecutor) -> None:
        self.stop = threading.Event()
        self._installation = installation
        self._pool = pool
        self._finished: list[Completion] = []
        self._without_pauses = threading.Event()
        self._without_pauses.set()
        self._clients = [pool.submit(self._send_requests) for _ in range(2)]

    def begin(self, completion: Completion, leave: threading.Event | None = None) -> None:
        self._clients.append(self._pool.submit(completion.read, leave))
        self.wait_until(lambda: completion.tokens, "the stream has begun")

    def start_successor(self, service: str, age: str = "new") -> Pod:
        """Meanwhile the clients pause between requests, or they would leave the pod no core to start on."""
        self._without_pauses.clear()
        try:
            successor = self._installation.start_successor(service, age)
        finally:
            self._without_pauses.set()
        self.wait_for_more_requests()
        return successor

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        def check() -> object:
            for client in self._clients:
                if client.done():
                    client.result()
            return condition()

        self._installation.pods["router"].server.wait_until(check, what)

    def wait_for_more_requests(self) -> None:
        wanted = len(self._finished) + 3
        self.wait_until(lambda: len(self._finished) >= wanted, "more requests finish")

    def finish(self) -> None:
        self.stop.set()
        for client in self._clients:
            client.result(120)

    def _send_requests(self) -> None:
        while not self.stop.is_set():
            self._finished.append(Completion(self._installation, 8).read())
            self._without_pauses.wait(PAUSE_SECONDS)


@contextlib.contextmanager
def under_load(installation: Installation) -> Iterator[Load]:
    with ThreadPoolExecutor(3) as pool:
        load = Load(installation, pool)
        try:
            load.wait_for_more_requests()
            yield load
            load.wait_for_more_requests()
            load.finish()
        finally:
            load.stop.set()


def metric(pod: Pod, port: str, name: str) -> float:
    text = pod.get(port, "/metrics", 30).raise_for_status().text
    (value,) = (
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name
    )
    return value


def assert_kv_crosses_the_network(installation: Installation) -> None:
    context, generation = installation.pods["context"], installation.pods["generation"]
    sent, received = context.host.sent_bytes(), metric(generation, "http", "baton_kv_transfer_bytes_total")

    record = Completion(installation, 8).read().record()

    assert (record["context_worker"], record["generation_workers"]) == (context.name, [generation.name])
    assert record["transferred_tokens"] >= PROMPT_TOKENS - 1
    assert record["recomputed_tokens"] == 0
    kv_bytes = metric(generation, "http", "baton_kv_transfer_bytes_total") - received
    assert context.host.sent_bytes() - sent >= kv_bytes > 0


def test_kv_crosses_over_ipv6_and_a_worker_whose_transfers_fail_is_set_aside(tmp_path):
    """UCX cannot connect an IPv4 address to an IPv6 one, so that hand-offs really fail."""
    with installed(tmp_path, "ipv6") as installation:
        assert_kv_crosses_the_network(installation)
        installation.family = "ipv4"
        installation.lose_vllm_cache()
        installation.retire("context", installation.start_successor("context"))
        records = [Completion(installation, 8).read().record() for _ in range(3)]
        assert records[0]["recomputed_tokens"] > 0
        assert (records[-1]["placement_reason"], records[-1]["recomputed_tokens"]) == ("transfers_failing", 0)


def test_kv_crosses_between_hosts(installation):
    assert_kv_crosses_the_network(installation)


def test_the_secret_guards_the_router(installation):
    assert httpx.get(f"{installation.url}/v1/models", timeout=30, trust_env=False).status_code == 401
    assert installation.http.get(f"{installation.url}/admin/cluster").status_code == 403


def test_redis_is_replaced_under_load_and_keeps_what_it_stored(installation):
    def redis_is_up() -> float:
        return metric(installation.pods["router"], "metrics-0", "baton_redis_up")

    body = {"input": "Hello", "max_output_tokens": 4}
    stored = installation.http.post(f"{installation.url}/v1/responses", json=body).raise_for_status().json()
    with under_load(installation) as load:
        installation.stop_redis()
        load.wait_until(lambda: not redis_is_up(), "the router misses Redis")
        load.wait_for_more_requests()
        installation.start_redis()
        load.wait_until(redis_is_up, "the router finds Redis again")
    assert installation.http.get(f"{installation.url}/v1/responses/{stored['id']}").json()["output"] == stored["output"]
    assert_kv_crosses_the_network(installation)


def test_the_context_worker_is_replaced_under_load(installation):
    with under_load(installation) as load:
        installation.retire("context", load.start_successor("context"))
    assert_kv_crosses_the_network(installation)


def test_the_generation_worker_is_replaced_in_the_middle_of_a_stream(installation):
    stream = Completion(installation, ENDLESS)
    with under_load(installation) as load:
        load.begin(stream, leave=load.stop)
        installation.retire("generation", load.start_successor("generation"))
        tokens_at_exit = stream.tokens
        load.wait_until(lambda: stream.tokens > tokens_at_exit + 10, "the stream goes on")
    assert stream.record()["generation_workers"] == ["generation-old", "generation-new"]
    assert_kv_crosses_the_network(installation)


def test_the_router_is_replaced_in_the_middle_of_a_stream(installation):
    stream = Completion(installation, 250)  # longer than the preStop hook
    with under_load(installation) as load:
        successor = load.start_successor("router")
        load.begin(stream)
        installation.retire("router", successor)
    assert stream.record()["state"] == "finished"
    assert_kv_crosses_the_network(installation)


def test_another_model_takes_over_behind_the_same_router(installation, other_model):
    """It comes last, as it leaves the other model."""
    flags = [*VALUES["modelArgs"], f"--served-model-name={installation.model}"]
    installation.upgrade(render(CPU_TRIAL, **VALUES | {"model": str(other_model), "modelArgs": flags}))
    before = Completion(installation, 8).read().record()["model_version"]
    with under_load(installation) as load:
        for role in ("context", "generation"):
            installation.retire(role, load.start_successor(role, "updated"))
    assert Completion(installation, 8).read().record()["model_version"] not in (before, "")
    assert_kv_crosses_the_network(installation)
