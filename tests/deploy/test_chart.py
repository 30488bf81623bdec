"""What the chart renders, where an API server would accept a mistake."""

import json
import re
import shutil

import pytest
import yaml

from baton.common.environment import flag_name
from baton.common.network import free_ports
from baton.common.sizes import parse_size
from baton.common.updates import FINISH_SECONDS
from baton.engine.kv.identity_settings import ANSWER_FLAGS
from harness.programs import DEPLOY, ROOT, ProgramFailed, run
from tests.deploy.chart import (
    CHART,
    CPU_TRIAL,
    EVERY_OPTION,
    FURTHER_MODELS,
    GPU_8B,
    SERVICES,
    Release,
    render,
    selects,
)
from tests.deploy.kubelet import command_of, variables_of, working_claim
from tests.deploy.redis_process import assert_keeps_its_data


@pytest.fixture(scope="module")
def release() -> Release:
    return render(EVERY_OPTION)


@pytest.mark.parametrize("values", [CPU_TRIAL, GPU_8B, EVERY_OPTION], ids=lambda path: path.stem)
def test_lint(values):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--values", values)


def test_plain_manifests_are_in_step(tmp_path):
    run(ROOT / "scripts/render-manifests", tmp_path / "fresh.yaml")
    fresh, kept = (
        Release(path.read_text()) for path in (tmp_path / "fresh.yaml", DEPLOY / "kubernetes/cpu-trial.yaml")
    )
    assert fresh.objects == kept.objects, "run scripts/render-manifests"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"contxt": {"replicas": 2}}, "contxt"),
        ({"generation": {"replica": 2}}, "replica"),
        ({"models": [{"name": "a", "model": "x"}, {"name": "b", "model": "x"}]}, "a second time"),
        ({"models": [{"name": "Not_a_label", "model": "x"}]}, "name"),
        ({"device": "tpu"}, "device"),
        ({"context": {"tensorParallelSize": 0}}, "tensorParallelSize"),
        ({"context": {"args": ["--dtype=float32"]}}, "args"),
        ({"args": ["--max-model-len", "512"]}, "args"),
        ({"router": {"args": ["--port=80"]}}, "args"),
        ({"modelArgs": ["-tp", "2"]}, "modelArgs"),
        ({"secrets": {"apiKeys": ["a,b"]}}, "apiKeys"),
        ({"secrets": {"redisPassword": "p@ss"}}, "redisPassword"),
        ({"secrets": {"existingSecret": "mine", "apiKeys": ["a"]}}, "not both"),
        ({"redis": {"url": "localhost:6379"}}, "url"),
        ({"fileStore": {"url": "/tmp/files"}}, "url"),
        ({"fileStore": {"url": "s3://bucket", "existingClaim": "files"}}, "not both"),
        ({"modelArgs": ["-pp", "two"]}, "must be a whole number"),
        ({"router": {"autoscaling": {"queueTarget": 4}}}, "queueTarget"),
        ({"ingress": {"enabled": True}}, "host"),
        ({"httpRoute": {"enabled": True}}, "parentRefs"),
        ({"generation": {"autoscaling": {"target": 70}}}, "target"),
        ({"router": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"context": {"autoscaling": {"enabled": True}}}, "KEDA reads Prometheus"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    with pytest.raises(ProgramFailed, match=complaint):
        render(**values)


def test_the_shape_of_the_model_starts_a_rollout_and_nothing_renames_the_cluster():
    def rollout(**values) -> str:
        release = render(**values)
        assert {release.flag(service, "--cluster") for service in SERVICES} == {"serving-baton"}
        (name,) = {release.flag(service, "--rollout") for service in SERVICES}
        return name

    reshaped = [rollout(), rollout(model="other"), rollout(modelArgs=["--dtype=float32"]), rollout(device="cpu")]
    assert len(set(reshaped)) == len(reshaped)
    assert rollout(image={"tag": "rebuilt"}, context={"tensorParallelSize": 2, "replicas": 3}) == reshaped[0]
    assert render(clusterName="mine").flag("router", "--cluster") == "mine"


def test_flags_on_which_workers_must_agree_cannot_pass_by_the_rollout():
    flags = [flag_name(name) for name in ANSWER_FLAGS]
    with pytest.raises(ProgramFailed) as refusal:
        render(generation={"args": flags})
    assert len(set(re.findall(r"/generation/args/(\d+)", str(refusal.value)))) == len(flags)
    assert render(modelArgs=flags).flag("router", "--rollout") != render().flag("router", "--rollout")


def test_a_new_release_keeps_the_cluster_and_the_rollout(tmp_path):
    def names(chart) -> set[str]:
        return set(re.findall(r"--(?:cluster|rollout)=([\w.-]+)", run("helm", "template", "baton", chart)))

    later = shutil.copytree(CHART, tmp_path / "chart")
    (later / "Chart.yaml").write_text(re.sub("appVersion: .*", "appVersion: 9.0.0", (CHART / "Chart.yaml").read_text()))
    assert names(later) == names(CHART) > {"default-baton"}


def models_with(**small) -> dict:
    embed, other = yaml.safe_load(FURTHER_MODELS.read_text())["models"]
    return {"models": [embed, other | small]}


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"modelArgs": ["--max-model-len=8192"]}, ["context", "generation"]),
        ({"model": "other"}, ["context", "generation"]),
        ({"modelArgs": ["--hf-token=$(HF_TOKEN)"]}, SERVICES),
        (models_with(modelArgs=["--dtype=bfloat16"]), ["small-con", "small-gen"]),
        ({"secrets": {"apiKeys": ["rotated"]}}, ["router"]),
        ({"secrets": {"apiKeys": ["key"], "adminKey": "mine"}}, ["router"]),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_concerns(change, restarted):
    def pods(**values) -> dict[str, dict]:
        deployments = render(FURTHER_MODELS, **{"secrets": {"apiKeys": ["key"]}} | values).all("Deployment")
        return {each["metadata"]["name"].removeprefix("baton-"): each["spec"]["template"] for each in deployments}

    before, after = pods(), pods(**change)
    assert {name for name in before if before[name] != after[name]} == set(restarted)


@pytest.mark.parametrize(
    ("values", "gpus"),
    [
        ({"modelArgs": ["--pipeline-parallel-size=2"]}, [2, 4]),
        ({"args": ["--pipeline_parallel_size", "3"], "context": {"args": ["-pp", "1"]}}, [1, 6]),
        ({"context": {"args": ["-pp=2", "--prefill-context-parallel-size", "2"]}}, [4, 2]),
        ({"env": [{"name": "BATON_PIPELINE_PARALLEL_SIZE", "value": "2"}], "context": {"args": ["-pp=3"]}}, [3, 4]),
    ],
)
def test_a_worker_asks_for_a_gpu_for_each_of_its_ranks(values, gpus):
    release = render(GPU_8B, **values)
    assert [release.container(role)["resources"]["limits"]["nvidia.com/gpu"] for role in SERVICES[1:]] == gpus


def test_a_further_model_has_its_own_pipeline_stages():
    release = render(FURTHER_MODELS, modelArgs=["-pp=2"], **models_with(modelArgs=["-pp=3"]))
    workers = ("generation", "embed-gen", "small-gen")
    assert [release.container(name)["resources"]["limits"]["nvidia.com/gpu"] for name in workers] == [4, 1, 3]


@pytest.mark.parametrize(
    ("values", "size"),
    [
        ({}, "2Gi"),
        ({"kvCache": {"ram": "32Gi"}}, f"{34 * 1024}Mi"),
        ({"kvCache": {"ram": "1Ti"}, "context": {"sharedMemory": "1.5Gi"}}, f"{1024 * 1024 + 1536}Mi"),
        ({"kvCache": {"ram": "512Mi", "existingClaim": "kv"}, "context": {"sharedMemory": "1G"}}, "1466Mi"),
        ({"kvCache": {"existingClaim": "kv"}}, None),
        ({"kvCache": {"ram": "1Gi"}, "context": {"args": ["--kv-ram", "64GB"]}}, None),
    ],
)
def test_shared_memory_holds_the_ram_tier(values, size):
    release = render(**values)
    sizes = [
        volume["emptyDir"].get("sizeLimit")
        for service in ("context", "router")
        for volume in release.pod(service)["spec"]["volumes"]
        if volume["name"] == "shm"
    ]
    assert sizes == [size, "64Mi"]


@pytest.mark.parametrize("role", ["context", "generation"])
def test_compile_caches_lie_on_the_claim(role):
    release = render(GPU_8B)
    container = release.container(role)
    (home,) = (variable["value"] for variable in container["env"] if variable["name"] == "HOME")
    (mount,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == home)
    (volume,) = (volume for volume in release.pod(role)["spec"]["volumes"] if volume["name"] == mount)
    assert "persistentVolumeClaim" in volume
    assert release.variables(role)["TORCHINDUCTOR_CACHE_DIR"]["value"].startswith("$(HOME)/")


def test_a_router_gets_the_models_flags_as_they_were_written():
    template = """{{ 'it\'s "quoted"' }} $HOME\n"""
    assert render(modelArgs=[f"--chat-template={template}"]).flag("router", "--chat-template") == template


def test_flags_reach_their_services():
    release = render(GPU_8B)
    assert {release.flag(service, "--max-model-len") for service in SERVICES} == {"32768"}
    assert [release.flag(role, "--tensor-parallel-size") for role in ("context", "generation")] == ["1", "2"]
    assert [service for service in SERVICES if "--enable-auto-tool-choice" in release.container(service)["args"]] == [
        "router"
    ]


def test_workers_alone_get_the_tiers_and_their_claim(release):
    for role in ("context", "generation"):
        flags = [release.flag(role, flag) for flag in ("--kv-ram", "--kv-disk", "--kv-disk-size")]
        assert (parse_size(flags[0]), parse_size(flags[2])) == (1 << 30, 50 << 30)
        assert {"name": "kv", "mountPath": flags[1]} in release.container(role)["volumeMounts"]
        assert {"name": "kv", "persistentVolumeClaim": {"claimName": "kv"}} in release.pod(role)["spec"]["volumes"]
    assert "kv" not in [volume["name"] for volume in release.pod("router")["spec"]["volumes"]]


def test_routers_get_a_file_store_only_if_all_of_them_share_it(release):
    assert {"name": "files", "mountPath": release.flag("router", "--file-store")} in release.container("router")[
        "volumeMounts"
    ]
    assert {"name": "files", "persistentVolumeClaim": {"claimName": "files"}} in release.pod("router")["spec"][
        "volumes"
    ]
    assert "files" not in [volume["name"] for volume in release.pod("context")["spec"]["volumes"]]
    assert render(fileStore={"url": "s3://bucket/a"}).flag("router", "--file-store") == "s3://bucket/a"
    assert not any("--file-store" in each for each in render().container("router")["args"])


def test_a_services_own_variable_wins(release):
    assert release.variables("context")["UCX_TLS"]["value"] == "rc,cuda_copy"
    assert release.variables("generation")["UCX_TLS"]["value"] == "all"


def test_only_gpu_workers_ask_for_devices(release):
    assert release.container("generation")["resources"]["limits"] == {
        "memory": "64Gi",
        "nvidia.com/gpu": 4,
        "rdma/ib": 1,
    }
    assert release.container("context")["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 1}
    assert "limits" not in release.container("router")["resources"]
    assert "limits" not in render(CPU_TRIAL).container("context")["resources"]


@pytest.mark.parametrize("service", SERVICES)
def test_the_grace_period_outlasts_the_drain(service):
    release = render(**{service: {"drainSeconds": 600}})
    hook = release.container(service).get("lifecycle")
    pause = int(hook["preStop"]["exec"]["command"][-1]) if hook else 0
    assert release.flag(service, "--drain-seconds") == "600"
    assert release.pod(service)["spec"]["terminationGracePeriodSeconds"] > pause + 600


@pytest.mark.parametrize("role", ["context", "generation"])
def test_a_rollout_waits_for_the_routers_and_for_the_old_versions_streams(release, role):
    container = release.container(role)
    assert container["readinessProbe"]["httpGet"]["path"] == "/ready"
    assert release.pod(role)["spec"]["terminationGracePeriodSeconds"] > FINISH_SECONDS
    assert container["livenessProbe"]["terminationGracePeriodSeconds"] < 60  # a hung worker finishes nothing


def test_secrets_stay_in_the_secret_and_client_keys_in_the_router(release):
    def keys(component: str) -> set[str]:
        sources = (variable.get("valueFrom", {}) for variable in release.variables(component).values())
        return {source["secretKeyRef"]["key"] for source in sources if "secretKeyRef" in source}

    assert keys("router") == release.get("Secret", "baton")["data"].keys()
    assert keys("context") == keys("generation") == {"worker-token", "redis-password", "hub-token"}
    assert keys("redis") == {"redis-password"}
    assert release.variables("router")["BATON_REDIS"]["value"] == "redis://:$(REDIS_PASSWORD)@baton-redis:6379"


def test_a_router_does_not_start_without_the_keys_of_an_existing_secret():
    source = render(GPU_8B).variables("router")["BATON_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert source == {"name": "baton-secrets", "key": "api-keys", "optional": False}


def test_new_secrets_replace_the_pods(release):
    changed = render(EVERY_OPTION, secrets={"redisPassword": "other"})
    assert all(changed.pod(component) != release.pod(component) for component in (*SERVICES, "redis"))


def test_rendered_manifests_hold_no_secret_and_never_differ():
    release = render(secrets={"keysSecret": "teams"})
    assert [secret.keys() & {"data", "stringData"} for secret in release.all("Secret")] == [set()]
    assert release.objects == render(secrets={"keysSecret": "teams"}).objects


@pytest.mark.parametrize(
    "door",
    [
        {"ingress": {"enabled": True, "host": "llm.example.com"}},
        {"httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}]}},
        {"service": {"type": "LoadBalancer"}},
        {"service": {"type": "NodePort"}},
    ],
    ids=str,
)
def test_a_door_to_the_outside_needs_keys_unless_it_is_meant_to_be_open(door):
    with pytest.raises(ProgramFailed, match="would let anyone use the model"):
        render(**door, secrets={"adminKey": "admin"}, env=[{"name": "BATON_API_KEY", "value": " "}])
    assert "BATON_ADMIN_KEY" in render(**door, allowOpenAccess=True).variables("router")


@pytest.mark.parametrize(
    "keys",
    [
        {"secrets": {"apiKeys": ["key"]}},
        {"secrets": {"keysSecret": "teams"}},
        {"secrets": {"existingSecret": "mine"}},
        {"router": {"args": ["--api-key", "key"]}},
        {"router": {"env": [{"name": "BATON_API_KEY", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]}},
    ],
    ids=lambda keys: str(keys)[:40],
)
def test_keys_of_any_kind_allow_an_ingress_and_bring_an_admin_key(keys):
    release = render(**keys, ingress={"enabled": True, "host": "llm.example.com"})
    assert release.all("Ingress") and "BATON_ADMIN_KEY" in release.variables("router")


def test_prometheus_sends_the_admin_key_to_routers_alone(release):
    def keys(release: Release) -> dict[str, dict | None]:
        endpoints = release.get("PodMonitor", "baton")["spec"]["podMetricsEndpoints"]
        return {each["port"]: each.get("authorization", {}).get("credentials") for each in endpoints}

    admin = {"name": "baton", "key": "admin-key"}
    assert keys(release) == {"metrics-0": admin, "metrics-1": admin, "metrics-2": admin, "http": None}
    assert not any(keys(render(GPU_8B)).values()), "an existing Secret that the chart cannot see may lack it"


def test_redis_keeps_its_data_on_a_claim(release, tmp_path):
    container, (port,) = release.container("redis"), free_ports(1)
    assert release.get("PersistentVolumeClaim", working_claim(release.pod("redis")["spec"], container))
    (folder := tmp_path / "claim").mkdir()
    command = command_of(container, variables_of(container, release, {}))
    assert_keeps_its_data(command, f"redis://:store@127.0.0.1:{port}", folder, {})

    own = render(redis={"volume": {"existingClaim": "mine"}})
    assert working_claim(own.pod("redis")["spec"], own.container("redis")) == "mine"
    assert not own.all("PersistentVolumeClaim")


def test_an_external_redis_replaces_the_bundled_one():
    release = render(redis={"url": "rediss://store.example:6380"})
    assert {release.variables(service)["BATON_REDIS"]["value"] for service in SERVICES} == {
        "rediss://store.example:6380"
    }
    assert not [item for item in release.objects if item["metadata"]["name"] == "baton-redis"]


@pytest.mark.parametrize("values", [GPU_8B, EVERY_OPTION], ids=["keda", "hpa"])
def test_replicas_are_left_to_an_autoscaler_where_there_is_one(values):
    release = render(values)
    autoscalers = release.all("ScaledObject") + release.all("HorizontalPodAutoscaler")
    scaled = {autoscaler["spec"]["scaleTargetRef"]["name"] for autoscaler in autoscalers}
    assert scaled >= {"baton-context", "baton-generation"}
    assert scaled == {item["metadata"]["name"] for item in release.all("Deployment") if "replicas" not in item["spec"]}


def test_the_adapter_supplies_what_the_hpas_read(release):
    rules = yaml.safe_load((DEPLOY / "examples/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    releases = release, render(FURTHER_MODELS, autoscaler={"kind": "hpa"})
    autoscalers = [item for each in releases for item in each.all("HorizontalPodAutoscaler")]
    metrics = [metric for item in autoscalers for metric in item["spec"]["metrics"]]
    read = {metric["pods"]["metric"]["name"] for metric in metrics if metric["type"] == "Pods"}
    assert read == {rule["name"]["as"] for rule in rules}


@pytest.mark.parametrize("service", SERVICES)
def test_a_disruption_budget_covers_one_service(release, service):
    selector = release.get("PodDisruptionBudget", f"baton-{service}")["spec"]["selector"]
    covered = [name for name in (*SERVICES, "redis") if selects(selector, release.pod(name)["metadata"]["labels"])]
    assert covered == [service]


def test_the_pod_monitor_scrapes_every_process_once(release):
    monitor = release.get("PodMonitor", "baton")["spec"]

    def scraped(component: str) -> list[int]:
        if not selects(monitor["selector"], release.pod(component)["metadata"]["labels"]):
            return []
        return [
            release.ports(component)[endpoint["port"]]
            for endpoint in monitor["podMetricsEndpoints"]
            if endpoint["port"] in release.ports(component)
            and release.container(component)["name"] not in [rule["regex"] for rule in endpoint.get("relabelings", ())]
        ]

    first = int(release.flag("router", "--metrics-port"))
    assert scraped("router") == [first, first + 1, first + 2]
    assert scraped("context") == scraped("generation") == [int(release.flag("context", "--http-port"))]
    assert scraped("redis") == []


def test_alerts_and_dashboard_are_shipped_unchanged(release):
    assert release.get("PrometheusRule", "baton")["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    dashboard = release.get("ConfigMap", "baton-dashboard")["data"]["baton.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())


def test_extra_volumes_pod_labels_and_sentinel_with_tls():
    volume, mount = {"name": "ca", "secret": {"secretName": "ca"}}, {"name": "ca", "mountPath": "/ca"}
    labels = {"team": "serving", "app.kubernetes.io/component": "mine"}
    release = render(
        extraVolumes=[volume],
        extraVolumeMounts=[mount],
        router={"podLabels": labels},
        redis={"url": "rediss+sentinel://one:26379/main"},
    )
    for component in SERVICES:
        assert volume in release.pod(component)["spec"]["volumes"]
        assert mount in release.container(component)["volumeMounts"]
    given = release.pod("router")["metadata"]["labels"]
    assert (given["team"], given["app.kubernetes.io/component"]) == ("serving", "router")


def test_each_further_model_has_workers_that_are_scaled_on_their_own():
    release, alone = render(FURTHER_MODELS), render(FURTHER_MODELS, models=[])
    deployments = {each["metadata"]["name"].removeprefix("baton-"): each["spec"] for each in release.all("Deployment")}
    replicas = {name: spec.get("replicas") for name, spec in deployments.items() if name not in ("router", "redis")}
    assert replicas == {"context": 1, "generation": 3, "embed-gen": None, "small-con": 2, "small-gen": 1}
    for name, spec in deployments.items():
        owners = [
            other
            for other, each in deployments.items()
            if selects(each["selector"], spec["template"]["metadata"]["labels"])
        ]
        assert owners == [name]
    assert release.flag("small-gen", "--model") == "distilbert/distilgpt2"
    assert release.container("small-gen")["args"][-2:] == ["--tensor-parallel-size=1", "--dtype=float32"]
    assert release.pod("embed-gen")["spec"]["nodeSelector"] == {"pool": "gpu"}
    assert release.pod("generation") == alone.pod("generation"), "a further model must not restart the first"
    assert release.flag("embed-gen", "--cluster") == release.flag("router", "--cluster")
    (scaler,) = release.all("ScaledObject")
    assert 'model="intfloat/e5-small-v2"' in scaler["spec"]["triggers"][0]["metadata"]["query"]
    labels = release.pod("embed-gen")["metadata"]["labels"]
    assert selects(release.get("NetworkPolicy", "baton-workers")["spec"]["podSelector"], labels)
    assert selects(release.get("PodMonitor", "baton")["spec"]["selector"], labels)


def test_certificates_reach_every_service_and_named_keys_the_router_alone(release):
    for service in SERVICES:
        mounts = {each["name"]: each["mountPath"] for each in release.container(service)["volumeMounts"]}
        assert release.flag(service, "--cluster-tls") == mounts["cluster-tls"]
        assert ("keys" in mounts) == (service == "router")
    assert release.flag("router", "--keys") == "/keys/keys.yaml"
