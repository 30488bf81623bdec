"""The Compose files, as Compose's own client reads them."""

import json
import os
from pathlib import Path

import pytest
import yaml

from baton.common.network import free_ports
from harness.programs import DEPLOY, run
from tests.deploy.chart import SERVICES
from tests.deploy.queries import alert_rules
from tests.deploy.redis_process import assert_keeps_its_data

CPU = ["compose.yaml"]
GPU = ["compose.yaml", "compose.gpu.yaml"]


def services(files: list[str], **variables: str) -> dict[str, dict]:
    options = [f"--file={DEPLOY / 'compose' / file}" for file in files]
    config = run("docker-compose", *options, "config", "--format=json", env={"PATH": os.environ["PATH"], **variables})
    return json.loads(config)["services"]


def bind_mounts(service: dict) -> dict[str, Path]:
    return {mount["target"]: Path(mount["source"]) for mount in service.get("volumes", ()) if mount["type"] == "bind"}


@pytest.mark.parametrize(("files", "device"), [(CPU, "cpu"), (GPU, "cuda")])
def test_all_three_services_run_the_image_that_is_built(files, device):
    config = services(files)
    build = config["router"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DEPLOY / "Dockerfile"
    assert build["args"] == {"DEVICE": device}
    (image,) = {config[name]["image"] for name in SERVICES}
    assert image.endswith(f"-{device}")


def test_gpu_workers_have_what_cuda_ipc_needs():
    config = services(GPU, GENERATION_GPU="2,3")
    workers = [config["context"], config["generation"]]
    assert {worker[kind] for worker in workers for kind in ("pid", "ipc")} == {"service:namespaces"}
    assert config["namespaces"]["ipc"] == "shareable"
    assert [worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] for worker in workers] == [-1, -1]
    assert [worker["environment"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["0", "2,3"]


@pytest.mark.parametrize("files", [CPU, GPU])
def test_workers_share_a_volume_for_the_disk_tier(files):
    config = services(files, BATON_KV_DISK="/kv")
    for worker in (config["context"], config["generation"]):
        sources = {mount["target"]: mount["source"] for mount in worker["volumes"]}
        assert sources[worker["environment"]["BATON_KV_DISK"]] == "kv"


def test_the_router_keeps_batches_on_a_volume():
    router = services(CPU)["router"]
    sources = {mount["target"]: mount["source"] for mount in router["volumes"]}
    assert sources[router["environment"]["BATON_FILE_STORE"]] == "files"


def test_mounted_files_exist_and_ports_stay_on_loopback():
    config = services(CPU).values()
    assert {path.is_file() for service in config for path in bind_mounts(service).values()} == {True}
    assert {port["host_ip"] for service in config for port in service.get("ports", ())} == {"127.0.0.1"}


class Containers:
    """Runs the services' entrypoints on this machine, each with only the volumes that it mounts."""

    def __init__(self, folder: Path, files: list[str] = CPU, **variables: str) -> None:
        self.config, self._folder = services(files, **variables), folder
        stand_ins = {
            "baton": 'env | grep ^BATON_; printf "%s\\n" "$@" >arguments',
            "hostname": "echo 172.18.0.5 fd00::5",
            "docker-entrypoint.sh": 'exec "$@"',
        }
        for name, script in stand_ins.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        self.run("secrets")

    def root(self, name: str) -> Path:
        root = self._folder / "containers" / name
        root.mkdir(parents=True, exist_ok=True)
        for mount in self.config[name]["volumes"]:
            source, target = self._folder / "volumes" / mount["source"], root / mount["target"].lstrip("/")
            if mount["type"] == "volume":
                source.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source)
        return root

    def command(self, name: str) -> list[str]:
        service = self.config[name]
        words = service["entrypoint"] + (service.get("command") or [])
        # `config` leaves dollar signs escaped.
        return [word.replace("$$", "$").replace(" /secrets", f" {self.root(name)}/secrets") for word in words]

    def environment(self, name: str) -> dict[str, str]:
        given = {key: value for key, value in self.config[name].get("environment", {}).items() if value is not None}
        return given | {"PATH": f"{self._folder}:{os.environ['PATH']}"}

    def run(self, name: str) -> dict[str, str]:
        """The variables that Baton gets."""
        output = run(*self.command(name), env=self.environment(name), cwd=self.root(name))
        return dict(line.split("=", 1) for line in output.splitlines())


def test_a_worker_gets_its_flags_and_advertises_its_first_address(tmp_path):
    containers = Containers(tmp_path, MODEL_ARGS="--dtype float32", CONTEXT_ARGS="--cpus 0-3")
    containers.run("context")
    arguments = (containers.root("context") / "arguments").read_text().splitlines()
    assert arguments == ["context", "--dtype", "float32", "--cpus", "0-3", "--advertise-host", "172.18.0.5"]


@pytest.mark.parametrize("files", [CPU, GPU])
def test_secrets_are_generated_once_for_each_installation(tmp_path_factory, files):
    def secrets(folder: Path) -> list[dict[str, str]]:
        containers = Containers(folder, files, BATON_API_KEY="client")
        return [containers.run(service) for service in SERVICES]

    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    router, *workers = generated = secrets(first)
    assert workers == [{name: router[name] for name in ("BATON_WORKER_TOKEN", "BATON_REDIS")}] * 2
    assert secrets(first) == generated
    assert dict(secrets(second)[0].items() & router.items()) == {
        "BATON_API_KEY": "client",
        "BATON_FILE_STORE": "/files",
    }
    assert min(len(router["BATON_WORKER_TOKEN"]), len(router["BATON_ADMIN_KEY"])) >= 32


def test_no_service_reads_a_secret_before_it_is_made():
    config = services(CPU)

    def waits(name: str) -> bool:
        needs = config[name].get("depends_on", {})
        return needs.get("secrets", {}).get("condition") == "service_completed_successfully" or any(map(waits, needs))

    made = {mount["source"] for mount in config["secrets"]["volumes"]}
    readers = {name for name, each in config.items() if made & {mount["source"] for mount in each["volumes"]}}
    assert {name for name in readers if not waits(name)} == {"secrets"}


@pytest.mark.parametrize(
    "variables",
    [{"BATON_API_KEY": "a"}, {"ROUTER_ARGS": "--keys /models/keys.yaml"}, {"BATON_ADMIN_KEY": "my own key"}],
    ids=lambda variables: next(iter(variables)),
)
def test_prometheus_has_the_routers_admin_key_and_the_alerts(tmp_path, variables):
    containers = Containers(tmp_path, **variables)
    config = containers.root("prometheus") / "etc/prometheus/prometheus.yml"
    assert f"{len(alert_rules())} rules found" in run("promtool", "check", "config", config)
    routers, workers = yaml.safe_load(config.read_text())["scrape_configs"]
    key = (config.parent / routers["authorization"]["credentials_file"]).read_text()
    assert key == containers.run("router")["BATON_ADMIN_KEY"]
    assert "authorization" not in workers


def test_a_cluster_without_keys_asks_for_no_admin_key(tmp_path):
    assert Containers(tmp_path).run("router").keys() == {"BATON_WORKER_TOKEN", "BATON_REDIS", "BATON_FILE_STORE"}


def test_redis_takes_the_generated_password_and_keeps_its_data(tmp_path):
    containers, (port,) = Containers(tmp_path), free_ports(1)
    url = containers.run("router")["BATON_REDIS"].replace("redis:6379", f"127.0.0.1:{port}")
    # /data is the image's working folder.
    folder, environment = containers.root("redis") / "data", containers.environment("redis")
    assert_keeps_its_data(containers.command("redis"), url, folder, environment)
