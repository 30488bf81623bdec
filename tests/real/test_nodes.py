"""Workers that span nodes, as the chart starts them, with each pod on a host of its own. Needs root.

The tests share one cluster and run in order, as each start of a worker takes several imports of vLLM.
"""

import contextlib
import itertools
import signal
import uuid
from collections.abc import Callable, Iterator

import psutil
import pytest

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from harness.cluster import Api
from harness.programs import descendants
from tests.deploy.chart import CPU_TRIAL, render
from tests.deploy.kubelet import Kubelet, Pod
from tests.deploy.leader_worker_set import injected_variables
from tests.deploy.network import Network
from tests.device.answers import Answer, prompt, request, together
from tests.device.verdicts import not_handed_off
from tests.support.adapters import merged_model
from tests.support.answers import joined
from tests.support.tiny_models import build_model

pytestmark = pytest.mark.root

TENSOR = {"nodes": 2, "tensorParallelSize": 2}
DATA = {"nodes": 2, "dataParallelSize": 2}
PIPELINE = {"nodes": 2, "args": ["--pipeline-parallel-size=2", "--sleep-idle-seconds=4"]}


class Nodes(contextlib.ExitStack):
    def __init__(self, network: Network, folder) -> None:
        super().__init__()
        self.network = network
        self.model = build_model("experts", folder / "model")
        self._folder = folder
        self._redis_host = network.add_host()

    def start(self) -> None:
        kubelet = self._kubelet()
        self.enter_context(kubelet.running("redis", "redis", self._redis_host, self._redis_host.ipv4))
        host = self.network.add_host()
        self.router = self.enter_context(kubelet.running("router", "router", host, host.ipv4))
        self.api = Api(self.router.url("http"))
        self.tensor, self.data = self.add("tensor", "context", TENSOR), self.add("data", "generation", DATA)
        self.wait_until_ready([*self.tensor, *self.data, self.router], "tensor-0", "data-0-dp0", "data-1-dp1")

    def add(self, name: str, role: str, shape: dict) -> list[Pod]:
        """One replica of a LeaderWorkerSet. The first pod starts before its own name resolves, as it may there."""
        pods, leader = [], f"{name}-0.{name}.serving"
        for index in range(shape["nodes"]):
            kubelet = self._kubelet({leader: pods[0].ip} if pods else {}, **{role: shape})
            host, variables = self.network.add_host(), injected_variables(leader, shape["nodes"], index)
            pods.append(self.enter_context(kubelet.running(role, f"{name}-{index}", host, host.ipv4, variables)))
        return pods

    def wait_until_ready(self, pods: list[Pod], *workers: str) -> None:
        for pod in pods:
            pod.wait_until_ready()
        self.wait_until(lambda: self.states().items() >= {(each, "ready") for each in workers}, "the router sees them")

    def states(self) -> dict[str, str]:
        return {worker["id"]: worker["state"] for worker in self.api.get("/admin/cluster")["workers"]}

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        self.router.server.wait_until(condition, what)

    def stream_through(self, fault: Callable[[], object]) -> Answer:
        body = request(prompt(300), 400, cache_salt=uuid.uuid4().hex)
        with self.api.stream(body) as (reply, events):
            beginning = list(itertools.islice(events, 3))
            fault()
            return Answer("stream", body, joined([*beginning, *events]), self.api.record(reply))

    def assert_is_what_transformers_says(self, answer: Answer) -> None:
        import torch

        given, tokens = answer.body["prompt"], answer.choices[0]["token_ids"]
        model = merged_model(self.model, {})
        with torch.no_grad():
            logits = model(torch.tensor([given + tokens])).logits[0, len(given) - 1 : -1]
        assert len(tokens) == answer.body["max_tokens"]
        assert tokens == logits.argmax(-1).tolist()

    def _kubelet(self, names: dict[str, str] | None = None, **roles: dict) -> Kubelet:
        release = render(
            CPU_TRIAL,
            model=str(self.model),
            modelArgs=["--dtype=float32", "--max-model-len=1024", "--max-num-seqs=8", "--enable-expert-parallel"],
            env=[{"name": "UCX_TLS", "value": "tcp"}],
            secrets={"workerToken": "worker-token", "redisPassword": "redis-password"},
            router={"args": ["--disaggregate=always", "--no-worker-seconds=300"]},
            **roles,
        )
        return Kubelet(release, {"baton-redis": self._redis_host.ipv4, **(names or {})}, self._folder)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory) -> Iterator[Nodes]:
    with (
        Network() as network,
        network.add_host().entered(),
        Nodes(network, tmp_path_factory.mktemp("nodes")) as nodes,
    ):
        nodes.start()
        yield nodes


def has_ranks(pod: Pod) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(process.name().startswith("VLLM::Worker") for process in descendants(pod.server.process.pid))
    return True


def exit_codes(pods: list[Pod]) -> list[int]:
    return [pod.exit_code() for pod in pods]


def test_a_tensor_parallel_worker_hands_off_to_each_node_of_a_group(nodes):
    answers = together(nodes.api, {size: request(prompt(size), 40) for size in range(150, 158)})
    assert not_handed_off(answers) == []
    assert {answer.record["generation_workers"][0] for answer in answers} == {"data-0-dp0", "data-1-dp1"}
    for answer in answers:
        assert (answer.record["context_worker"], answer.record["recomputed_tokens"]) == ("tensor-0", 0)
        nodes.assert_is_what_transformers_says(answer)


def test_a_group_drains_when_its_second_node_is_told_and_its_kv_moves_to_both_nodes_of_a_worker(nodes):
    answer = nodes.stream_through(lambda: nodes.data[1].server.process.send_signal(signal.SIGTERM))
    assert exit_codes(nodes.data) == [0, 0]
    assert answer.record["generation_workers"][1:] == ["tensor-0"]
    assert answer.record["recomputed_tokens"] < 2 * CPU_BLOCK_SIZE, "its KV comes along"
    nodes.assert_is_what_transformers_says(answer)


def test_a_stream_outlives_a_group_that_loses_a_node(nodes):
    group = nodes.add("again", "generation", DATA)
    nodes.wait_until_ready(group, "again-0-dp0", "again-1-dp1")
    answer = nodes.stream_through(lambda: nodes.network.unplug(group[1].host))
    assert exit_codes(group) == [1, 1]
    assert answer.record["generation_workers"][1:] == ["tensor-0"]
    nodes.assert_is_what_transformers_says(answer)


def test_a_stream_outlives_a_worker_that_loses_a_node_and_goes_on_in_a_pipeline(nodes):
    def replace() -> None:
        nodes.network.unplug(nodes.tensor[1].host)
        assert exit_codes(nodes.tensor) == [1, 1]
        nodes.pipeline = nodes.add("pipeline", "generation", PIPELINE)
        for pod in nodes.pipeline:
            pod.wait_until_ready()
        assert all(map(has_ranks, nodes.pipeline))

    answer = nodes.stream_through(replace)
    assert answer.record["generation_workers"] == ["tensor-0", "pipeline-0"]
    nodes.assert_is_what_transformers_says(answer)


def test_a_worker_sleeps_on_both_nodes_and_drains_when_its_headless_node_is_told(nodes):
    nodes.wait_until(lambda: not any(map(has_ranks, nodes.pipeline)), "both stages have gone")
    assert nodes.states()["pipeline-0"] == "sleeping"
    assert nodes.pipeline[1].terminate() == 0
    assert exit_codes(nodes.pipeline) == [0, 0]
