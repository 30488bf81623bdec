"""The image's install step, run on the files that .dockerignore lets through, in an environment shaped like vLLM's."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import yaml

from harness.programs import DEPLOY, ROOT, run
from tests.deploy.chart import CHART

# Older than the newest release, so an install that ignored vLLM's bounds would overshoot it.
PSUTIL_BOUND = "7.0.0"


def copy_build_context(context: Path) -> None:
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context / name)


def add_stand_in(site: Path, name: str, version: str, code: str = "", requires: tuple[str, ...] = ()) -> None:
    (site / f"{name}.py").write_text(code)
    record = site / f"{name}-{version}.dist-info"
    record.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    (record / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {line}" for line in requires]) + "\n")


def test_the_install_adds_baton_and_leaves_the_engine_alone(tmp_path):
    context, python = tmp_path / "context", tmp_path / "venv/bin/python"
    copy_build_context(context)
    run("uv", "venv", "--python", sys.executable, tmp_path / "venv")
    run("uv", "pip", "install", "--python", python, "packaging")
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    add_stand_in(site, "torch", "2.13.0+image", "class version: cuda = '13.0'")
    add_stand_in(site, "vllm", "0.32.0+image", requires=(f"psutil<={PSUTIL_BOUND}", "numpy<1; extra == 'unused'"))

    run(python, "deploy/install_beside_vllm.py", cwd=context, timeout=600)

    listing = json.loads(run("uv", "pip", "list", "--python", python, "--format=json"))
    versions = {package["name"]: package["version"] for package in listing}
    assert (versions["vllm"], versions["torch"], versions["psutil"]) == ("0.32.0+image", "2.13.0+image", PSUTIL_BOUND)
    assert {name for name in versions if name.startswith("nixl")} == {"nixl", "nixl-cu13"}
    sources = {path.relative_to(context / "services") for path in (context / "services").rglob("*") if path.is_file()}
    assert [source for source in sources if not (site / "baton" / source).is_file()] == []
    assert "--kv-cache-size" in run(python.with_name("baton"), "context", "--help", cwd=tmp_path)


def test_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    vllm_version = re.search(r"^ARG VLLM_VERSION=(.+)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    assert f"vllm=={vllm_version}" in project["optional-dependencies"]["cuda"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    texts = [path.read_text() for path in (*DEPLOY.glob("compose/compose*"), ROOT / "docs/kubernetes.md")]
    assert set(re.findall(r"baton:([\d.]+)-", "".join(texts))) == {project["version"]}
