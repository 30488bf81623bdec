"""TLS for a router's HTTP and gRPC ports."""

import contextlib
import ssl

from baton.common.errors import StartError
from baton.common.settings import RouterSettings
from baton.common.tls import Certificates


class FrontTls:
    def __init__(self, settings: RouterSettings) -> None:
        files = str(settings.ssl_certfile), str(settings.ssl_keyfile), settings.ssl_ca_certs
        flags = "--ssl-certfile with --ssl-keyfile" + " and --ssl-ca-certs" * bool(settings.ssl_ca_certs)
        self._certificates = Certificates(flags, *files)
        self._loaded = self._certificates.current()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._certificates.load_into(self.context)
        self.context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs or 0)
        self.checks_clients = self.context.verify_mode == ssl.CERT_REQUIRED
        self.credentials = self._certificates.server_credentials(checks_clients=self.checks_clients)
        try:
            if settings.ssl_ciphers:
                self.context.set_ciphers(settings.ssl_ciphers)
        except ssl.SSLError:
            raise StartError("--ssl-ciphers names no cipher that OpenSSL has") from None

    def refresh(self) -> None:
        """Connections that are open keep the certificates that they began with."""
        if (current := self._certificates.current()) != self._loaded:
            with contextlib.suppress(OSError):  # they are changing again
                self._certificates.load_into(self.context)
                self._loaded = current
