"""Network namespaces on a bridge that is itself in a namespace, so the machine's own network stays untouched."""

import contextlib
import ctypes
import json
import os
import signal
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from harness.programs import run

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    namespace: str
    ipv4: str
    ipv6: str

    def sent_bytes(self) -> int:
        (link,) = json.loads(run("ip", "-n", self.namespace, "-json", "-statistics", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Puts the calling thread, and the threads that it starts, on this host."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            _set_network(here.fileno())
            try:
                yield
            finally:
                _set_network(home.fileno())


class Network(contextlib.ExitStack):
    """Closing it removes its namespaces and kills what still runs in them."""

    def __init__(self) -> None:
        super().__init__()
        self._prefix = f"baton-{uuid.uuid4().hex[:8]}"
        self._hosts = 0

    def __enter__(self) -> "Network":
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._switch = self._add_namespace("switch")
            _ip(self._switch, "link add switch0 up type bridge mcast_snooping 0")
            on_failure.pop_all()
        return self

    def add_host(self) -> Host:
        self._hosts += 1
        number = self._hosts
        host = Host(self._add_namespace(str(number)), f"10.244.0.{number}", f"fd00:244::{number}")
        _ip(self._switch, f"link add port{number} up master switch0 type veth peer name eth0 netns {host.namespace}")
        _ip(host.namespace, f"address add {host.ipv4}/24 dev eth0")
        _ip(host.namespace, f"address add {host.ipv6}/64 dev eth0 nodad")
        _ip(host.namespace, "link set eth0 up")
        _ip(host.namespace, "link set lo up")
        return host

    def unplug(self, host: Host) -> None:
        """Its addresses go silent, as a deleted pod's do."""
        _ip(host.namespace, "link delete eth0")

    def _add_namespace(self, suffix: str) -> str:
        name = f"{self._prefix}-{suffix}"
        run("ip", "netns", "add", name)
        self.callback(_remove_namespace, name)
        return name


def _ip(namespace: str, command: str) -> None:
    run("ip", "-n", namespace, *command.split())


def _remove_namespace(name: str) -> None:
    for pid in set(map(int, run("ip", "netns", "pids", name).split())) - {os.getpid()}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    run("ip", "netns", "delete", name)


def _set_network(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
