"""What the chart renders for workers and data-parallel groups that span nodes."""

import pytest

from baton.cli.main import parse
from baton.common.nodes import NodeLayout
from harness.programs import ProgramFailed
from tests.deploy.chart import GPU_235B, SEVERAL_NODES, Release, render, selects
from tests.deploy.kubelet import command_of
from tests.deploy.leader_worker_set import injected_variables


@pytest.fixture(scope="module")
def release() -> Release:
    return render(SEVERAL_NODES)


def gpus(release: Release, component: str) -> int:
    return release.container(component)["resources"]["limits"]["nvidia.com/gpu"]


def layout(release: Release, component: str, index: int) -> NodeLayout:
    command = command_of(release.container(component), injected_variables("first.example", 2, index))
    return NodeLayout.of(parse(command[1:]).vllm_args)


def test_only_what_spans_nodes_is_a_leader_worker_set_and_its_pods_divide_the_gpus(release):
    sets = {each["metadata"]["name"]: each["spec"]["leaderWorkerTemplate"] for each in release.all("LeaderWorkerSet")}
    assert {name: (pods["size"], gpus(release, name.removeprefix("baton-"))) for name, pods in sets.items()} == {
        "baton-context": (2, 8),
        "baton-generation": (2, 4),
        "baton-staged-gen": (3, 1),
    }
    assert {each["metadata"]["name"] for each in release.all("Deployment")} == {
        f"baton-{name}" for name in ("router", "redis", "small-gen")
    }
    assert gpus(release, "small-gen") == 1


def test_each_pod_learns_its_place_from_the_controller(release):
    assert layout(release, "context", 1) == NodeLayout(2, 1, "first.example", workers=1)
    assert layout(release, "generation", 0) == NodeLayout(2, 0, "first.example", workers=4)


def test_every_rank_can_be_reached_and_is_scraped(release):
    ports = release.ports("generation")
    assert sorted(ports.values()) == list(range(9000, 9006))
    policy = release.get("NetworkPolicy", "baton-workers")["spec"]
    routers, workers, monitors = policy["ingress"]
    assert [each["port"] for each in routers["ports"]] == [ports["grpc"], ports["grpc-1"]]
    assert [each["port"] for each in monitors["ports"]] == [ports["http"], ports["http-1"]]
    for component in ("context", "generation", "staged-gen"):
        labels = release.pod(component)["metadata"]["labels"]
        assert selects(policy["podSelector"], labels) and selects(workers["from"][0]["podSelector"], labels)
        assert selects(release.get("PodDisruptionBudget", f"baton-{component}")["spec"]["selector"], labels)
    endpoints = release.get("PodMonitor", "baton")["spec"]["podMetricsEndpoints"]
    assert [each["port"] for each in endpoints] == ["metrics-0", "http", "http-1"]


def test_each_rank_has_room_for_its_tier_and_a_split_worker_has_none(release):
    def volumes(component: str) -> dict:
        return {volume["name"]: volume for volume in release.pod(component)["spec"]["volumes"]}

    assert volumes("generation")["shm"]["emptyDir"]["sizeLimit"] == f"{2048 + 2 * 1024}Mi"
    assert volumes("context")["shm"]["emptyDir"]["sizeLimit"] == "2Gi" and "kv" not in volumes("context")
    assert not [flag for flag in release.container("context")["args"] if flag.startswith(("--kv-ram", "--kv-disk"))]


def test_autoscalers_scale_whole_groups_by_the_load_of_a_rank(release):
    target = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "name": "baton-generation"}
    scaler = release.get("ScaledObject", "baton-generation")["spec"]
    assert scaler["scaleTargetRef"] == target
    assert [float(trigger["metadata"]["threshold"]) for trigger in scaler["triggers"]] == [4 * 0.7, 4 * 4]
    assert "replicas" not in release.get("LeaderWorkerSet", "baton-generation")["spec"]
    (autoscaler,) = render(SEVERAL_NODES, autoscaler={"kind": "hpa"}).all("HorizontalPodAutoscaler")
    assert autoscaler["spec"]["scaleTargetRef"] == target


def test_the_large_example_fills_two_nodes_and_widens_to_a_third():
    release = render(GPU_235B)
    assert (gpus(release, "context"), gpus(release, "generation"), release.all("LeaderWorkerSet")) == (4, 8, [])
    wider = render(GPU_235B, generation={"nodes": 2, "dataParallelSize": 16})
    assert (gpus(wider, "generation"), layout(wider, "generation", 1).workers) == (8, 16)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"context": {"nodes": 2}}, "nodes of context must divide the product of its parallel sizes, which is 1"),
        ({"generation": {"nodes": 4, "dataParallelSize": 2, "tensorParallelSize": 2}}, "divide its dataParallelSize"),
        ({"generation": {"nodes": 0}}, "nodes"),
        *(({"args": [flag]}, "args") for flag in ("--nnodes=2", "--headless", "-dp", "--data_parallel_size=2")),
    ],
)
def test_a_shape_that_cannot_start_is_refused(values, complaint):
    with pytest.raises(ProgramFailed, match=complaint):
        render(**values)
