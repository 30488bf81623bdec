"""What the tests know of LeaderWorkerSet, whose own definition no package ships.

To test against that one, set LEADER_WORKER_SET_CRD to its file, which that project keeps in config/crd/bases.
"""

import os
from pathlib import Path

import yaml

_GROUP = "leaderworkerset.x-k8s.io"
_COUNT, _TEXT, _COUNT_OR_PERCENT = (
    {"type": "integer", "minimum": 0},
    {"type": "string"},
    {"x-kubernetes-int-or-string": True},
)


def _object(*required: str, **fields: dict) -> dict:
    return {"type": "object", "properties": fields, "required": list(required)}


def _one_of(*values: str) -> dict:
    return _TEXT | {"enum": list(values)}


# The fields of its v1 API that the chart may use. A pod template is checked by `stateful_set` instead.
_SPEC = _object(
    "leaderWorkerTemplate",
    replicas=_COUNT | {"default": 1},
    startupPolicy=_one_of("LeaderCreated", "LeaderReady"),
    rolloutStrategy=_object(
        "type",
        type=_one_of("RollingUpdate"),
        rollingUpdateConfiguration=_object(maxSurge=_COUNT_OR_PERCENT, maxUnavailable=_COUNT_OR_PERCENT),
    ),
    leaderWorkerTemplate=_object(
        "workerTemplate",
        size=_COUNT | {"minimum": 1},
        restartPolicy=_one_of("RecreateGroupOnPodRestart", "None"),
        workerTemplate={"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    ),
)


def definition() -> dict:
    if path := os.environ.get("LEADER_WORKER_SET_CRD"):
        return yaml.safe_load(Path(path).read_text())
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": _object(spec=_SPEC, status=_object(replicas=_COUNT))},
        "subresources": {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}},
    }
    names = {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"leaderworkersets.{_GROUP}"},
        "spec": {"group": _GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def stateful_set(leader_worker_set: dict, replica: int) -> dict:
    """As the controller makes one for the pods of a replica after its first."""
    name, pods = leader_worker_set["metadata"]["name"], leader_worker_set["spec"]["leaderWorkerTemplate"]
    template = pods["workerTemplate"]
    spec = {"replicas": pods["size"] - 1, "serviceName": name, "template": template}
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": f"{name}-{replica}"},
        "spec": spec | {"selector": {"matchLabels": template["metadata"]["labels"]}},
    }


def injected_variables(leader: str, size: int, index: int) -> dict[str, str]:
    """What its webhook adds to each container. `leader` is the DNS name of the replica's first pod."""
    return {"LWS_LEADER_ADDRESS": leader, "LWS_GROUP_SIZE": str(size), "LWS_WORKER_INDEX": str(index)}
