"""Certificates that may be replaced while a service runs."""

import logging
import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from baton.common.errors import StartError

logger = logging.getLogger(__name__)

CLUSTER_NAME = "baton"  # the DNS name in every certificate of `--cluster-tls`


class Pems(NamedTuple):
    chain: bytes
    key: bytes
    authorities: bytes | None


class Certificates:
    """Keeps the last good certificates while the files do not match, as in the middle of a rotation."""

    def __init__(self, flags: str, chain: str | Path, key: str | Path, authorities: str | Path | None) -> None:
        """`flags` name the files in messages."""
        self._flags = flags
        self._chain, self._key, self._authorities = Path(chain), Path(key), authorities and Path(authorities)
        try:
            self._pems = self._seen = self._read()
            self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        except OSError as error:
            raise StartError(f"cannot use {flags}: {error}") from None

    @classmethod
    def of_cluster(cls, folder: str | None) -> "Certificates | None":
        if not folder:
            return None
        return cls(f"--cluster-tls {folder}", *(Path(folder, name) for name in ("tls.crt", "tls.key", "ca.crt")))

    def current(self) -> Pems:
        """Reads the files, so call it for each new connection and not for each RPC."""
        try:
            if (found := self._read()) != self._seen:
                self._seen = found
                self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
                self._pems = found
                logger.info("Using the new certificates of %s", self._flags)
        except ssl.SSLError as error:
            logger.warning("Keeping the old certificates of %s: %s", self._flags, error)
        except OSError:  # a file is being replaced
            pass
        return self._pems

    def load_into(self, context: ssl.SSLContext) -> None:
        context.load_cert_chain(self._chain, self._key, password="")  # or OpenSSL would ask at the terminal
        if self._authorities:
            context.load_verify_locations(self._authorities)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        chain, key, authorities = self.current()
        return grpc.ssl_channel_credentials(authorities, key, chain)

    def server_credentials(self, *, checks_clients: bool) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            chain, key, authorities = self.current()
            return grpc.ssl_server_certificate_configuration([(key, chain)], authorities)

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration, checks_clients)

    def _read(self) -> Pems:
        authorities = self._authorities.read_bytes() if self._authorities else None
        return Pems(self._chain.read_bytes(), self._key.read_bytes(), authorities)
