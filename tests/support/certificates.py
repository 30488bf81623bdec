"""Certificates for `--cluster-tls`."""

from pathlib import Path

import trustme


def write_cluster_tls(folder: Path, signer: trustme.CA, *also_trusted: trustme.CA) -> str:
    folder.mkdir(exist_ok=True)
    certificate = signer.issue_cert("baton")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    (folder / "ca.crt").write_bytes(b"".join(each.cert_pem.bytes() for each in (signer, *also_trusted)))
    return str(folder)
