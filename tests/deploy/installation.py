"""A release with one pod for each component, replaced as its Deployments would do it."""

import contextlib
import dataclasses
from pathlib import Path

import httpx

from tests.deploy.chart import SERVICES, Release
from tests.deploy.kubelet import Kubelet, Pod
from tests.deploy.network import Network


class Installation(contextlib.ExitStack):
    """Each host has an address of both families. A new pod advertises the one of `family`."""

    def __init__(self, release: Release, network: Network, api_key: str, admin_key: str, logs: Path) -> None:
        super().__init__()
        self.model = release.flag("router", "--model")
        self.family = "ipv4"
        self.pods: dict[str, Pod] = {}
        self.http = self.enter_context(
            httpx.Client(headers={"Authorization": f"Bearer {api_key}"}, timeout=120, trust_env=False)
        )
        self._admin = {"Authorization": f"Bearer {admin_key}"}
        self._network = network
        # A Service's address outlives its pods.
        self._redis_host = network.add_host()
        self._kubelet = Kubelet(release, {"baton-redis": self._redis_host.ipv4}, logs)

    @property
    def url(self) -> str:
        return self.pods["router"].url("http")

    def start(self) -> None:
        self.pods = {component: self._start(component, "old") for component in ("redis", *SERVICES)}
        for service in SERVICES:
            self.pods[service].wait_until_ready()
        self._wait_until_known(self.pods["router"], self.pods["context"], self.pods["generation"])

    def upgrade(self, release: Release) -> None:
        """Pods that start from now on are those of this release."""
        self._kubelet = dataclasses.replace(self._kubelet, release=release)

    def lose_vllm_cache(self) -> None:
        """Pods that start from now on are like the first on a new volume."""
        self._kubelet = dataclasses.replace(self._kubelet, has_vllm_cache=False)

    def start_successor(self, service: str, age: str = "new") -> Pod:
        successor = self._start(service, age)
        successor.wait_until_ready()
        pods = self.pods | {service: successor}
        self._wait_until_known(*(pods[name] for name in SERVICES))
        return successor

    def retire(self, service: str, successor: Pod) -> None:
        old, self.pods[service] = self.pods[service], successor
        assert old.terminate() == 0, old.server.log.read_text()
        self._network.unplug(old.host)

    def stop_redis(self) -> None:
        assert self.pods["redis"].terminate() == 0

    def start_redis(self) -> None:
        self.pods["redis"] = self._start("redis", "new")

    def _start(self, component: str, age: str) -> Pod:
        host = self._redis_host if component == "redis" else self._network.add_host()
        ip = getattr(host, self.family)
        return self.enter_context(self._kubelet.running(component, f"{component}-{age}", host, ip))

    def _wait_until_known(self, router: Pod, *workers: Pod) -> None:
        """Does the job of minReadySeconds."""

        def all_are_ready() -> bool:
            reply = self.http.get(router.url("http") + "/admin/cluster", headers=self._admin)
            known = reply.raise_for_status().json()["workers"]
            return {pod.name for pod in workers} <= {worker["id"] for worker in known if worker["state"] == "ready"}

        router.server.wait_until(all_are_ready, f"{router.name} sees its workers")
