"""A real kube-apiserver and etcd on loopback. With no controllers or nodes, they validate and store but run nothing."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import trustme

from baton.common.network import free_ports
from harness.programs import ProgramFailed, run, serving


@dataclass(frozen=True)
class Kubernetes:
    folder: Path
    port: int

    def kubectl(self, *arguments: object, manifest: dict | None = None) -> str:
        """Warnings, such as Pod Security's and those of deprecation, count as failures."""
        source = ["--filename=-"] if manifest else []
        return self._run("kubectl", "--warnings-as-errors", *arguments, *source, input=json.dumps(manifest))

    def helm(self, *arguments: object) -> str:
        return self._run("helm", *arguments)

    def get(self, namespace: str, kinds: str) -> list[dict]:
        return json.loads(self.kubectl("get", kinds, "--namespace", namespace, "--output=json"))["items"]

    def is_ready(self) -> bool:
        try:
            return self.kubectl("get", "--raw=/readyz", "--request-timeout=5s") == "ok"
        except ProgramFailed:
            return False

    def _run(self, program: str, *arguments: object, **options) -> str:
        own = {"KUBECONFIG": str(self.folder / "kubeconfig"), "KUBECACHEDIR": str(self.folder / "cache")}
        return run(program, *arguments, env=os.environ | own, **options)


@contextlib.contextmanager
def running_kubernetes(folder: Path) -> Iterator[Kubernetes]:
    api_port, client_port, peer_port = free_ports(3)
    client_url, peer_url = (f"http://127.0.0.1:{port}" for port in (client_port, peer_port))
    _write_credentials(folder, f"https://127.0.0.1:{api_port}")
    etcd = [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    apiserver = [
        f"--etcd-servers={client_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api_port}",
        f"--tls-cert-file={folder / 'server.pem'}",
        f"--tls-private-key-file={folder / 'server.key'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=baton-test",
        f"--service-account-key-file={folder / 'server.key'}",
        f"--service-account-signing-key-file={folder / 'server.key'}",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    with (
        serving(folder / "etcd.log", "etcd", *etcd),
        serving(folder / "apiserver.log", "kube-apiserver", *apiserver) as server,
    ):
        kubernetes = Kubernetes(folder, api_port)
        server.wait_until(kubernetes.is_ready, "the API server is ready")
        yield kubernetes


def _write_credentials(folder: Path, url: str) -> None:
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
