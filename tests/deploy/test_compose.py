"""The Compose files, as Compose's own client reads them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness.programs import DEPLOY, run
from tests.deploy.chart import SERVICES
from tests.deploy.queries import alert_rules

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


def test_mounted_files_exist_and_ports_stay_on_loopback():
    config = services(CPU).values()
    assert {path.is_file() for service in config for path in bind_mounts(service).values()} == {True}
    assert {port["host_ip"] for service in config for port in service.get("ports", ())} == {"127.0.0.1"}


def test_a_worker_gets_its_flags_and_advertises_its_first_address(tmp_path):
    for name, script in {"baton": 'printf "%s\\n" "$@"', "hostname": "echo 172.18.0.5 fd00::5"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    worker = services(CPU, MODEL_ARGS="--dtype float32", CONTEXT_ARGS="--cpus 0-3")["context"]
    # `config` leaves dollar signs escaped.
    command = [word.replace("$$", "$") for word in worker["entrypoint"] + worker["command"]]
    arguments = run(*command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).splitlines()
    assert arguments == ["context", "--dtype", "float32", "--cpus", "0-3", "--advertise-host", "172.18.0.5"]


def test_prometheus_finds_the_alerts_where_they_are_mounted(tmp_path):
    for target, source in bind_mounts(services(CPU)["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    assert f"{len(alert_rules())} rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")
