"""Runs a rendered pod as a kubelet would, but on this machine's programs instead of an image."""

import base64
import contextlib
import math
import os
import re
import signal
import ssl
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub.constants import HF_HUB_CACHE

from harness.programs import Server, find, run, serving
from tests.deploy.chart import Release
from tests.deploy.network import Host

# Gives the command its pod's host name, hosts file and /dev/shm, then takes away root's capabilities.
_ENTER_POD = """
hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs -o "size=$3" shm /dev/shm && shift 3 &&
exec setpriv --no-new-privs --bounding-set=-all --inh-caps=-all "$@"
"""
_NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every root certificate for each probe


@dataclass(frozen=True)
class Pod:
    name: str
    host: Host
    ip: str
    spec: dict
    server: Server

    def url(self, port_name: str) -> str:
        (port,) = (port for port in self.spec["containers"][0]["ports"] if port["name"] == port_name)
        return f"http://{f'[{self.ip}]' if ':' in self.ip else self.ip}:{port['containerPort']}"

    def get(self, port_name: str, path: str, seconds: float) -> httpx.Response:
        return httpx.get(self.url(port_name) + path, timeout=seconds, trust_env=False, verify=_NO_ROOTS)

    def passes(self, probe: str) -> bool:
        target = self.spec["containers"][0][probe]["httpGet"]
        try:
            return self.get(target["port"], target["path"], 5).is_success
        except httpx.TransportError:
            return False

    def wait_until_ready(self) -> None:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            self.server.wait_until(lambda probe=probe: self.passes(probe), f"{self.name} passes its {probe}", 300)

    def terminate(self) -> int:
        """Runs the preStop hook, sends SIGTERM and returns the exit code. Raises where a kubelet would kill."""
        if hooks := self.spec["containers"][0].get("lifecycle"):
            run(*hooks["preStop"]["exec"]["command"])
        self.server.process.send_signal(signal.SIGTERM)
        return self.exit_code()

    def exit_code(self) -> int:
        """Waits as long as for a pod that has failed its liveness probe. A worker's own limit is half an hour."""
        limits = self.spec | self.spec["containers"][0].get("livenessProbe", {})
        return self.server.process.wait(limits["terminationGracePeriodSeconds"])


@dataclass(frozen=True)
class Kubelet:
    release: Release
    service_addresses: dict[str, str]
    logs: Path
    has_vllm_cache: bool = True  # without it, a start imports vLLM once more, to inspect the model's class

    @contextlib.contextmanager
    def running(
        self, component: str, name: str, host: Host, ip: str, injected: dict[str, str] | None = None
    ) -> Iterator[Pod]:
        """`injected` are the variables that a controller's webhook would add."""
        spec, container = self.release.pod(component)["spec"], self.release.container(component)
        # Not under pytest's folder, whose name is too long for the Unix sockets that vLLM makes in it.
        with tempfile.TemporaryDirectory() as scratch:
            variables = variables_of(container, self.release, {"metadata.name": name, "status.podIP": ip})
            variables |= injected or {}
            command = command_of(container, variables)
            hosts = Path(scratch, "hosts")
            names = {"localhost": "127.0.0.1", name: ip, **self.service_addresses}
            hosts.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
            isolate = ["netns", "exec", host.namespace, find("unshare"), "--mount", "--uts", "--ipc"]
            enter = ["sh", "-c", _ENTER_POD, "sh", name, hosts, _shared_memory(spec), find(command[0]), *command[1:]]
            environment = variables | _stand_ins(scratch)
            if self.has_vllm_cache:
                environment["VLLM_CACHE_ROOT"] = os.environ["VLLM_CACHE_ROOT"]
            folder = self._claimed_folder(spec, container) or scratch
            with serving(self.logs / f"{name}.log", "ip", *isolate, *enter, env=environment, cwd=folder) as server:
                yield Pod(name, host, ip, spec, server)

    def _claimed_folder(self, spec: dict, container: dict) -> Path | None:
        """Stands in for a working folder that lies on a claim, and so outlives the pod."""
        if not (claim := working_claim(spec, container)):
            return None
        (folder := self.logs / claim).mkdir(exist_ok=True)
        return folder


def working_claim(spec: dict, container: dict) -> str | None:
    mounts = {mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == container.get("workingDir")}
    claims = (volume["persistentVolumeClaim"]["claimName"] for volume in spec["volumes"] if volume["name"] in mounts)
    return next(claims, None)


def variables_of(container: dict, release: Release, fields: dict[str, str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for variable in container.get("env", ()):
        match variable:
            case {"value": value}:
                value = _expand(value, variables)
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                value = fields[path]
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": optional}}}:
                data = release.get("Secret", secret)["data"]
                if optional and key not in data:
                    continue
                value = base64.b64decode(data[key]).decode()
            case {"valueFrom": {"configMapKeyRef": {"name": name, "key": key}}}:
                value = release.get("ConfigMap", name)["data"][key]
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                value = str(math.ceil(float(container["resources"]["requests"]["cpu"])))
            case _:
                raise NotImplementedError(variable)
        variables[variable["name"]] = value
    return variables


def command_of(container: dict, variables: dict[str, str]) -> list[str]:
    return [_expand(word, variables) for word in container["command"] + container["args"]]


def _expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda reference: variables.get(reference[1], reference[0]), text)


def _shared_memory(spec: dict) -> str:
    sizes = {volume["name"]: volume.get("emptyDir", {}).get("sizeLimit") for volume in spec.get("volumes", ())}
    return sizes.get("shm", "64Mi").removesuffix("i")


def _stand_ins(scratch: str) -> dict[str, str]:
    """For the image's programs, the /tmp volume, and a /models volume that already holds the model."""
    return {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "HOME": scratch,
        "TMPDIR": scratch,
        "HF_HOME": scratch,
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
    }
