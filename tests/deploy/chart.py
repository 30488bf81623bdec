"""Renders the Helm chart."""

import json
import shlex
from pathlib import Path

import yaml

from harness.programs import DEPLOY, run

CHART = DEPLOY / "helm/baton"
CPU_TRIAL = DEPLOY / "examples/cpu-trial.yaml"
GPU_8B = DEPLOY / "examples/gpu-8b.yaml"
GPU_235B = DEPLOY / "examples/gpu-235b.yaml"
SEVERAL_NODES = Path(__file__).with_name("several-nodes.yaml")
EVERY_OPTION = Path(__file__).with_name("every-option.yaml")
FURTHER_MODELS = Path(__file__).with_name("further-models.yaml")
SERVICES = ("router", "context", "generation")


class Release:
    """The objects of a release named baton."""

    def __init__(self, manifests: str | list[dict]) -> None:
        objects = yaml.load_all(manifests, yaml.CSafeLoader) if isinstance(manifests, str) else manifests
        self.objects = list(filter(None, objects))

    def all(self, kind: str) -> list[dict]:
        return [item for item in self.objects if item["kind"] == kind]

    def get(self, kind: str, name: str) -> dict:
        (found,) = (item for item in self.all(kind) if item["metadata"]["name"] == name)
        return found

    def pod(self, component: str) -> dict:
        (spec,) = (
            item["spec"]
            for item in self.all("Deployment") + self.all("LeaderWorkerSet")
            if item["metadata"]["name"] == f"baton-{component}"
        )
        return spec.get("template") or spec["leaderWorkerTemplate"]["workerTemplate"]

    def container(self, component: str) -> dict:
        (container,) = self.pod(component)["spec"]["containers"]
        return container

    def flag(self, component: str, name: str) -> str:
        """With what the pod takes from a ConfigMap filled in."""
        given = {
            variable: self.get("ConfigMap", source["name"])["data"][source["key"]]
            for variable, fields in self.variables(component).items()
            if (source := fields.get("valueFrom", {}).get("configMapKeyRef"))
        }
        arguments = [*shlex.split(given.get("BATON_MODEL_ARGS", "")), *self.container(component)["args"]]
        (value,) = (arg.partition("=")[2] for arg in arguments if arg.startswith(f"{name}="))
        return given.get(value.removeprefix("$(").removesuffix(")"), value)

    def variables(self, component: str) -> dict[str, dict]:
        return {variable["name"]: variable for variable in self.container(component).get("env", ())}

    def ports(self, component: str) -> dict[str, int]:
        return {port["name"]: port["containerPort"] for port in self.container(component)["ports"]}


def render(*files: Path, **values: object) -> Release:
    options = [f"--values={file}" for file in (*files, "-")]
    return Release(run("helm", "template", "baton", CHART, "--namespace=serving", *options, input=json.dumps(values)))


def selects(selector: dict, labels: dict[str, str]) -> bool:
    """Whether a label selector, with no operator but In, matches."""
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        term["operator"] == "In" and labels.get(term["key"]) in term["values"]
        for term in selector.get("matchExpressions", ())
    )
