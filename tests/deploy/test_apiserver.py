"""Installs the chart into a real API server that enforces the restricted Pod Security level."""

import uuid
from collections.abc import Iterator

import pytest

from harness.programs import DEPLOY, ProgramFailed
from tests.deploy.apiserver import Kubernetes, running_kubernetes
from tests.deploy.chart import CHART, CPU_TRIAL, EVERY_OPTION, FURTHER_MODELS, GPU_8B, SERVICES

# Other projects' kinds are registered without their schemas, so the server checks only their metadata.
FOREIGN_KINDS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "PodMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
]


def definition(group: str, version: str, kind: str) -> dict:
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory) -> Iterator[Kubernetes]:
    with running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
        for kind in FOREIGN_KINDS:
            kubernetes.kubectl("create", manifest=definition(*kind))
        kubernetes.kubectl("wait", "customresourcedefinitions", "--all", "--for=condition=Established")
        yield kubernetes


@pytest.fixture
def namespace(kubernetes) -> str:
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    metadata = {"name": f"test-{uuid.uuid4().hex[:8]}", "labels": labels}
    kubernetes.kubectl("create", manifest={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return metadata["name"]


def create_pod(kubernetes: Kubernetes, namespace: str, deployment: dict) -> str:
    """Does the absent controller's part, since admission judges pods and not Deployments. Returns the component."""
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"generateName": deployment["metadata"]["name"] + "-"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    kubernetes.kubectl("create", "--namespace", namespace, manifest=pod)
    return metadata["labels"]["app.kubernetes.io/component"]


def admitted_components(kubernetes: Kubernetes, namespace: str) -> set[str]:
    return {create_pod(kubernetes, namespace, deployment) for deployment in kubernetes.get(namespace, "deployments")}


@pytest.mark.parametrize("values", [CPU_TRIAL, GPU_8B, EVERY_OPTION, FURTHER_MODELS], ids=lambda path: path.stem)
def test_the_chart_installs_and_its_pods_are_admitted(kubernetes, namespace, values):
    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", values)
    further = {"further-worker"} if values == FURTHER_MODELS else set()
    assert admitted_components(kubernetes, namespace) == {*SERVICES, "redis", *further}

    # Helm lets an unknown field through with a warning.
    manifests = kubernetes.folder / "installed.yaml"
    manifests.write_text(kubernetes.helm("get", "manifest", "baton", "--namespace", namespace))
    strictly = ["--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"]
    kubernetes.kubectl("apply", *strictly, "--namespace", namespace, "--filename", manifests)


def test_the_plain_manifests_apply(kubernetes, namespace):
    kubernetes.kubectl("apply", "--namespace", namespace, "--filename", DEPLOY / "kubernetes/cpu-trial.yaml")
    assert admitted_components(kubernetes, namespace) == {*SERVICES, "redis"}


def test_a_pod_that_runs_as_root_would_be_noticed(kubernetes, namespace):
    as_root = "--set=router.podSpec.securityContext.runAsUser=0"
    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, as_root)
    with pytest.raises(ProgramFailed, match="violates PodSecurity"):
        admitted_components(kubernetes, namespace)


def test_an_upgrade_to_another_model_replaces_all_but_redis(kubernetes, namespace):
    def templates() -> dict[str, dict]:
        return {item["metadata"]["name"]: item["spec"]["template"] for item in kubernetes.get(namespace, "deployments")}

    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", CPU_TRIAL)
    before = templates()
    kubernetes.helm("upgrade", "baton", CHART, "--namespace", namespace, "--values", CPU_TRIAL, "--set=model=other")
    assert {name for name, template in templates().items() if template != before[name]} == {
        f"baton-{service}" for service in SERVICES
    }


def test_releases_with_the_longest_names_share_a_namespace(kubernetes, namespace):
    for release in ("a" * 53, "a" * 52 + "b"):
        kubernetes.helm("install", release, CHART, "--namespace", namespace, "--values", EVERY_OPTION)
    assert len(kubernetes.get(namespace, "deployments")) == 8
