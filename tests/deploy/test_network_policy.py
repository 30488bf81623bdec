"""Works out who may reach which port under the rendered policies, by Kubernetes' rules."""

import pytest

from tests.deploy.chart import EVERY_OPTION, SERVICES, Release, render, selects

UCX_PORT = 43210
PORTS = {
    "router": {8000, 8001, 9100, 9101, 9102},
    "context": {9000, 9001, 9002, UCX_PORT},
    "generation": {9000, 9001, 9002, UCX_PORT},
    "redis": {6379},
}


@pytest.fixture(scope="module")
def release() -> Release:
    return render(EVERY_OPTION)


def open_ports(release: Release, namespace: str, labels: dict[str, str]) -> dict[str, set[int]]:
    """The ports of each component that a pod with these labels can reach."""

    def is_caller(peer: dict) -> bool:
        if "namespaceSelector" not in peer:
            return namespace == "serving" and selects(peer["podSelector"], labels)
        in_namespace = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
        return in_namespace and selects(peer.get("podSelector", {}), labels)

    def admits(rule: dict, port: int) -> bool:
        return (not rule.get("from") or any(map(is_caller, rule["from"]))) and (
            not rule.get("ports") or {"port": port} in rule["ports"]
        )

    def is_open(component: str, port: int) -> bool:
        target = release.pod(component)["metadata"]["labels"]
        policies = [
            item["spec"] for item in release.all("NetworkPolicy") if selects(item["spec"]["podSelector"], target)
        ]
        return not policies or any(admits(rule, port) for policy in policies for rule in policy["ingress"])

    reached = {component: {port for port in ports if is_open(component, port)} for component, ports in PORTS.items()}
    return {component: ports for component, ports in reached.items() if ports}


def test_the_ports_checked_are_those_of_the_pods(release):
    assert {name: set(release.ports(name).values()) for name in PORTS} == {
        name: ports - {UCX_PORT} for name, ports in PORTS.items()
    }


def test_routers_reach_the_workers_api_and_redis(release):
    labels = release.pod("router")["metadata"]["labels"]
    assert open_ports(release, "serving", labels) == {"context": {9000}, "generation": {9000}, "redis": {6379}}


@pytest.mark.parametrize("role", ["context", "generation"])
def test_workers_reach_each_other_and_redis(release, role):
    labels = release.pod(role)["metadata"]["labels"]
    assert open_ports(release, "serving", labels) == {name: PORTS[name] for name in ("context", "generation", "redis")}


def test_a_new_redis_reaches_only_the_one_that_it_copies(release):
    assert open_ports(release, "serving", release.pod("redis")["metadata"]["labels"]) == {"redis": {6379}}


def test_clients_reach_only_the_routers_fronts(release):
    assert open_ports(release, "apps", {}) == {"router": {8000, 8001}}


def test_prometheus_reaches_only_metrics(release):
    assert open_ports(release, "monitoring", {}) == {
        "router": {9100, 9101, 9102},
        "context": {9001},
        "generation": {9001},
    }


@pytest.mark.parametrize("service", SERVICES)
def test_another_release_reaches_nothing(release, service):
    labels = release.pod(service)["metadata"]["labels"]
    assert open_ports(release, "serving", labels | {"app.kubernetes.io/instance": "other"}) == {}
    assert open_ports(release, "elsewhere", labels) == {}


def test_by_default_anyone_reaches_the_routers_fronts_and_no_more():
    assert open_ports(render(), "serving", {}) == {"router": {8000, 8001}}


def test_an_empty_list_of_monitors_admits_none():
    assert open_ports(render(networkPolicy={"monitoring": []}), "monitoring", {}) == {"router": {8000, 8001}}
