"""Installs the chart into a real API server that enforces the restricted Pod Security level."""

import json
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest
from redis import Redis

from baton.common.network import free_ports
from harness.programs import DEPLOY, ENVIRONMENT, ProgramFailed, run
from harness.redis_server import RedisServer
from tests.deploy import leader_worker_set
from tests.deploy.apiserver import Kubernetes, running_kubernetes
from tests.deploy.chart import CHART, CPU_TRIAL, EVERY_OPTION, FURTHER_MODELS, GPU_8B, SERVICES, SEVERAL_NODES, Release
from tests.deploy.kubelet import command_of, variables_of, working_claim
from tests.deploy.redis_process import running_redis

FIRST_RELEASE = Path(__file__).with_name("first-release")
SECRET_VARIABLES = ("BATON_WORKER_TOKEN", "REDIS_PASSWORD", "BATON_ADMIN_KEY")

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
        kubernetes.kubectl("create", manifest=leader_worker_set.definition())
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


def installed(kubernetes: Kubernetes, namespace: str) -> Release:
    return Release(kubernetes.get(namespace, "deployments,secrets,configmaps,jobs"))


def secrets_of(release: Release, component: str = "router") -> dict[str, str]:
    """As the pod would get them."""
    variables = variables_of(release.container(component), release, {"metadata.name": "pod", "status.podIP": "::1"})
    return {name: variables[name] for name in SECRET_VARIABLES if name in variables}


def run_job(kubernetes: Kubernetes, namespace: str, job: dict, account: Path) -> None:
    """With its service account's rights, and no others."""
    pod = job["spec"]["template"]["spec"]
    token = kubernetes.kubectl("create", "token", pod["serviceAccountName"], "--namespace", namespace)
    (account / "token").write_text(token.strip())
    (account / "namespace").write_text(namespace)
    shutil.copy(kubernetes.folder / "ca.pem", account / "ca.crt")
    (container,) = pod["containers"]
    address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(kubernetes.port)}
    run(sys.executable, *container["command"][1:], account, *container["args"][1:], env=address)


@pytest.mark.parametrize("values", [CPU_TRIAL, GPU_8B, EVERY_OPTION, FURTHER_MODELS], ids=lambda path: path.stem)
def test_the_chart_installs_and_its_pods_are_admitted(kubernetes, namespace, values):
    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", values)
    further = {"further-worker"} if values == FURTHER_MODELS else set()
    assert admitted_components(kubernetes, namespace) == {*SERVICES, "redis", *further}
    apply_strictly(kubernetes, namespace)


def test_workers_that_span_nodes_install_scale_and_have_their_pods_admitted(kubernetes, namespace):
    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", SEVERAL_NODES)
    apply_strictly(kubernetes, namespace)
    sets = kubernetes.get(namespace, "leaderworkersets")
    assert len(sets) == 3
    for each in sets:
        stateful_set = leader_worker_set.stateful_set(each, replica=999)
        kubernetes.kubectl("create", "--validate=strict", "--namespace", namespace, manifest=stateful_set)
        create_pod(kubernetes, namespace, stateful_set)
    (scaler,) = kubernetes.get(namespace, "scaledobjects")
    target = "{kind}/{name}".format(**scaler["spec"]["scaleTargetRef"])
    kubernetes.kubectl("scale", target, "--replicas=3", "--namespace", namespace)
    kubernetes.helm("upgrade", "baton", CHART, "--namespace", namespace, "--reuse-values", "--set=image.tag=next")
    assert kubernetes.kubectl("get", target, "--namespace", namespace, "--output=jsonpath={.spec.replicas}") == "3"

    mistaken = {key: sets[0][key] for key in ("apiVersion", "kind")} | {"metadata": {"name": "mistaken"}}
    mistaken["spec"] = sets[0]["spec"] | {"minReadySeconds": 30}
    with pytest.raises(ProgramFailed, match=r"unknown field .spec\.minReadySeconds"):
        kubernetes.kubectl("create", "--namespace", namespace, manifest=mistaken)


def apply_strictly(kubernetes: Kubernetes, namespace: str) -> None:
    """Helm lets an unknown field through with a warning."""
    manifests = kubernetes.folder / "installed.yaml"
    manifests.write_text(kubernetes.helm("get", "manifest", "baton", "--namespace", namespace))
    strictly = ["--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"]
    kubernetes.kubectl("apply", *strictly, "--namespace", namespace, "--filename", manifests)


def test_the_plain_manifests_apply_and_generate_their_secrets_once(kubernetes, namespace, tmp_path):
    def apply() -> Release:
        kubernetes.kubectl("apply", "--namespace", namespace, "--filename", DEPLOY / "kubernetes/cpu-trial.yaml")
        (job,) = kubernetes.get(namespace, "jobs")
        create_pod(kubernetes, namespace, job)
        run_job(kubernetes, namespace, job, tmp_path)
        return installed(kubernetes, namespace)

    secrets = secrets_of(apply())
    assert secrets.keys() == {"BATON_WORKER_TOKEN", "REDIS_PASSWORD"} and len(set(secrets.values())) == 2
    assert secrets_of(apply(), "generation") == secrets
    assert admitted_components(kubernetes, namespace) == {*SERVICES, "redis"}


def test_helm_generates_secrets_for_each_installation_and_keeps_them(kubernetes, namespace):
    def secrets(*command: str) -> dict[str, str]:
        kubernetes.helm(*command, "baton", CHART, "--namespace", namespace)
        release = installed(kubernetes, namespace)
        assert not release.all("Job")
        return secrets_of(release)

    keyless = secrets("install")
    assert keyless.keys() == {"BATON_WORKER_TOKEN", "REDIS_PASSWORD"}
    keyed = secrets("upgrade", "--set=secrets.apiKeys={key}")
    assert keyed.items() > keyless.items() and len({value for value in keyed.values() if len(value) >= 32}) == 3
    assert secrets("upgrade", "--reuse-values", "--set=modelArgs={--dtype=float32}") == keyed
    kubernetes.helm("uninstall", "baton", "--namespace", namespace)
    assert [each["metadata"]["name"] for each in kubernetes.get(namespace, "persistentvolumeclaims")] == ["baton-redis"]
    assert not secrets("install").items() & keyless.items()


def test_what_an_existing_secret_lacks_is_generated_but_for_the_clients_keys(kubernetes, namespace):
    def install(**data: str) -> Release:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "baton-secrets"}, "stringData": data}
        kubernetes.kubectl("apply", "--namespace", namespace, manifest=secret)
        kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", GPU_8B)
        return installed(kubernetes, namespace)

    with pytest.raises(ProgramFailed, match="baton-secrets has no api-keys"):
        install(**{"api-keys": "\n"})
    secrets = secrets_of(install(**{"api-keys": "key", "worker-token": "", "redis-password": "mine"}))
    assert secrets.pop("REDIS_PASSWORD") == "mine"
    assert [len(value) for value in secrets.values()] == [32, 32]
    (monitor,) = kubernetes.get(namespace, "podmonitors")
    credentials = monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
    assert credentials == {"name": "baton-generated", "key": "admin-key"}


@pytest.mark.parametrize("password", ["", "given"])
def test_an_upgrade_from_the_first_release_keeps_what_it_stored(kubernetes, namespace, tmp_path, password):
    def upgrade(*options: str) -> Release:
        values = f"--set=secrets.redisPassword={password}", "--set=modelArgs={--dtype=float32}"
        kubernetes.helm("upgrade", "baton", CHART, "--namespace", namespace, *values, *options)
        return installed(kubernetes, namespace)

    def strategy(release: Release) -> str:
        return release.get("Deployment", "baton-redis")["spec"]["strategy"]["type"]

    kubernetes.helm("install", "baton", FIRST_RELEASE, "--namespace", namespace)
    cluster = installed(kubernetes, namespace).flag("router", "--cluster")
    release = upgrade()
    assert {release.flag(service, "--cluster") for service in SERVICES} == {cluster}
    assert strategy(release) == "RollingUpdate"
    assert admitted_components(kubernetes, namespace) == {*SERVICES, "redis"}

    pod, server = release.pod("redis")["spec"], release.container("redis")
    (copier,) = pod["initContainers"]
    assert working_claim(pod, copier) == working_claim(pod, server)
    (folder := tmp_path / "claim").mkdir()
    variables = variables_of(copier, release, {})
    with RedisServer(f'requirepass "{password}"', "repl-diskless-sync-delay 0") as old:
        with Redis(port=old.port, password=password or None) as redis:
            redis.set(f"{cluster}:response", "kept", ex=3600)
        copy = [word.replace("baton-redis", "127.0.0.1") for word in command_of(copier, variables)]
        run(*copy, "-p", old.port, cwd=folder, env=ENVIRONMENT | variables)
    url = f"redis://:{variables['REDIS_PASSWORD']}@127.0.0.1:{free_ports(1)[0]}"
    with running_redis(command_of(server, variables), url, folder, {}) as redis:
        assert (redis.get(f"{cluster}:response"), redis.ttl(f"{cluster}:response") > 0) == (b"kept", True)
    run(*copy, "-p", old.port, cwd=folder, env=ENVIRONMENT | variables)  # a later pod has nothing to copy from

    def report_pods(count: int) -> None:
        status = "--subresource=status", "--type=merge", "--patch", json.dumps({"status": {"replicas": count}})
        kubernetes.kubectl("patch", "deployment/baton-redis", "--namespace", namespace, *status)

    report_pods(2)
    assert strategy(upgrade()) == "RollingUpdate"
    report_pods(1)
    later = upgrade("--set=model=other")
    assert (strategy(later), later.flag("router", "--cluster")) == ("Recreate", cluster)


def test_a_pod_that_runs_as_root_would_be_noticed(kubernetes, namespace):
    as_root = "--set=router.podSpec.securityContext.runAsUser=0"
    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, as_root)
    with pytest.raises(ProgramFailed, match="violates PodSecurity"):
        admitted_components(kubernetes, namespace)


def test_an_upgrade_to_another_model_replaces_only_the_workers(kubernetes, namespace):
    def templates() -> dict[str, dict]:
        return {item["metadata"]["name"]: item["spec"]["template"] for item in kubernetes.get(namespace, "deployments")}

    kubernetes.helm("install", "baton", CHART, "--namespace", namespace, "--values", CPU_TRIAL)
    before = templates()
    kubernetes.helm("upgrade", "baton", CHART, "--namespace", namespace, "--values", CPU_TRIAL, "--set=model=other")
    replaced = {name for name, template in templates().items() if template != before[name]}
    assert replaced == {"baton-context", "baton-generation"}


def test_releases_with_the_longest_names_share_a_namespace(kubernetes, namespace):
    for release in ("a" * 53, "a" * 52 + "b"):
        kubernetes.helm("install", release, CHART, "--namespace", namespace, "--values", EVERY_OPTION)
    assert len(kubernetes.get(namespace, "deployments")) == 8
