"""The certificates that the host trusts, and that a sandbox is told to."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl

    from .certificates import CertificateAuthority

# One for each client that has its own.
CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
    "npm_config_cafile",
)
_SYSTEM = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


class TrustStore:
    """A conversation's root certificates and its own authority, whose key stays in memory."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._files = [environ[name] for name in CA_VARIABLES if environ.get(name)]
        if not environ.get("SSL_CERT_FILE"):
            self._files += [file for file in _SYSTEM if os.path.isfile(file)][:1]

    @cached_property
    def roots(self) -> bytes:
        """The certificates alone: a bundle may also hold a client's key."""
        files = (Path(file) for file in dict.fromkeys(self._files) if os.access(file, os.R_OK))
        bundles = (file.read_bytes() for file in files if file.is_file())
        found = (pem for bundle in bundles for pem in _CERTIFICATE.findall(bundle))
        return b"".join(pem + b"\n" for pem in dict.fromkeys(found))

    @cached_property
    def authority(self) -> "CertificateAuthority":
        from .certificates import CertificateAuthority

        return CertificateAuthority()

    @cached_property
    def for_java(self) -> bytes:
        from .truststore import java_truststore

        return java_truststore(self.authority.certificate + self.roots)

    @cached_property
    def client_context(self) -> "ssl.SSLContext":
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["http/1.1"])
        if self.roots:
            context.load_verify_locations(cadata=self.roots.decode())
        return context
