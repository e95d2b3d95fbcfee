"""The certificates that the host trusts, and that a sandbox is told to.

Guarantees: only certificates are taken from the host's files, which may also hold a client's key.
"""

import binascii
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from fumehood.real_path import real_path

from .truststore import certificates_in, default_stores, java_truststore, named_stores

if TYPE_CHECKING:
    import ssl

    from .certificates import CertificateAuthority

# One for each client that has its own. They are read outside, and set inside.
CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT"),
    *("npm_config_cafile", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NIX_SSL_CERT_FILE"),
    *("HTTPLIB2_CA_CERTS", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "BUNDLE_SSL_CA_CERT"),
    *("CONDA_SSL_VERIFY", "COMPOSER_CAFILE", "HEX_CACERTS_PATH", "PERL_LWP_SSL_CA_FILE"),
)
READ_VARIABLES = (*CA_VARIABLES, "SSL_CERT_DIR", "GIT_SSL_CAPATH", "NPM_CONFIG_CAFILE")
_SYSTEM = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_SYSTEM_FOLDER = "/etc/ssl/certs"
_MAX_FILE, _MAX_FILES = 4 << 20, 2000
_CERTIFICATE = re.compile(
    rb"-----BEGIN CERTIFICATE-----([\sA-Za-z0-9+/=]+)-----END CERTIFICATE-----"
)


class TrustStore:
    """A conversation's root certificates and its own authority, whose key stays in memory."""

    def __init__(self, environ: Mapping[str, str], more: Iterable[str] = ()) -> None:
        """`more` are files or folders that the user's settings name."""
        self._environ = environ
        self._paths = [*(p for n in READ_VARIABLES for p in environ.get(n, "").split(":")), *more]
        self._has_system = not environ.get("SSL_CERT_FILE")
        if self._has_system:
            self._paths += [file for file in _SYSTEM if os.path.isfile(file)][:1]
        self._java_stores = list(named_stores(environ))
        self.has_java_store = bool(self._java_stores)
        """Whether an option names one, which Java inside would go without."""

    @cached_property
    def _roots(self) -> dict[bytes, bytes]:
        """The PEM of each, by its DER."""
        named = filter(None, dict.fromkeys(self._paths))
        files = dict.fromkeys(real_path(file) for path in named for file in _files(path))
        return dict(pair for file in files for pair in _certificates(_read(file)))

    @cached_property
    def roots(self) -> bytes:
        return b"".join(self._roots.values())

    @cached_property
    def authority(self) -> "CertificateAuthority":
        from .certificates import CertificateAuthority

        return CertificateAuthority()

    @cached_property
    def for_java(self) -> bytes:
        ours = dict(_certificates(self.authority.certificate))
        return java_truststore([*ours, *self._roots, *self._java_roots(with_default=True)])

    def _java_roots(self, *, with_default: bool) -> list[bytes]:
        stores = [*self._java_stores, *(default_stores(self._environ) if with_default else ())]
        return [der for file, password in stores for der in certificates_in(_read(file), password)]

    @cached_property
    def client_context(self) -> "ssl.SSLContext":
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["http/1.1"])
        for der in dict.fromkeys([*self._roots, *self._java_roots(with_default=self._has_system)]):
            with contextlib.suppress(ssl.SSLError, ValueError):
                context.load_verify_locations(cadata=der)
        if not self._environ.get("SSL_CERT_DIR"):  # OpenSSL looks there beside any file.
            context.load_verify_locations(capath=_SYSTEM_FOLDER)
        return context


def _files(path: str) -> list[str]:
    try:
        return [f"{path}/{name}" for name in sorted(os.listdir(path))[:_MAX_FILES]]
    except OSError:
        return [path]


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:  # `read` allocates all that it is asked for.
                return file.read(min(os.fstat(file.fileno()).st_size or _MAX_FILE, _MAX_FILE))
    return b""


@lru_cache(maxsize=4)
def _certificates(bundle: bytes) -> tuple[tuple[bytes, bytes], ...]:
    return tuple(_parsed(bundle))


def _parsed(bundle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each in DER and PEM. A damaged one is left out: clients would refuse the whole bundle."""
    for found in _CERTIFICATE.finditer(bundle):
        with contextlib.suppress(binascii.Error):
            der = binascii.a2b_base64(found[1])
            size = der[1] & 0x7F if len(der) > 4 else 0
            if der[:1] == b"\x30" and int.from_bytes(der[2 : 2 + size]) == len(der) - 2 - size:
                yield der, found[0] + b"\n"
