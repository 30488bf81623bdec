"""Gives a Secret a random value for each key that it lacks. Takes a service account's folder, the name and the keys."""

import os
import secrets
import ssl
import sys
from pathlib import Path

import httpx

account, name, keys = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
url = httpx.URL(
    scheme="https",
    host=os.environ["KUBERNETES_SERVICE_HOST"],
    port=int(os.environ["KUBERNETES_SERVICE_PORT"]),
    path=f"/api/v1/namespaces/{(account / 'namespace').read_text()}/secrets/{name}",
)
with httpx.Client(
    headers={"Authorization": f"Bearer {(account / 'token').read_text()}"},
    verify=ssl.create_default_context(cafile=account / "ca.crt"),
    trust_env=False,
) as api:
    secret = api.get(url).raise_for_status().json()
    patch = {
        # With the version, a second Job fails and looks again, rather than replace what pods may have read.
        "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
        "stringData": {key: secrets.token_hex(24) for key in keys if key not in secret.get("data", {})},
    }
    api.patch(url, json=patch, headers={"Content-Type": "application/merge-patch+json"}).raise_for_status()
