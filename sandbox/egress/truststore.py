"""Java's truststores: finding and reading the host's, and writing the sandbox's."""

import contextlib
import hashlib
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping

_MAGIC = b"\xfe\xed\xfe\xed"
_USUAL_PASSWORD = "changeit"
_OPTIONS = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS")
_BUILD_OPTIONS = ("MAVEN_OPTS", "GRADLE_OPTS", "SBT_OPTS")
_PROPERTY = r"""-Djavax\.net\.ssl\.%s=["']?([^\s"']+)"""


def named_stores(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The files that Java's options name, each with its password."""
    for options in filter(None, map(environ.get, (*_OPTIONS, *_BUILD_OPTIONS))):
        password = re.findall(_PROPERTY % "trustStorePassword", options) or [_USUAL_PASSWORD]
        yield from ((file, password[-1]) for file in re.findall(_PROPERTY % "trustStore", options))


def default_stores(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The JDK's own. PATH is not searched, since a call may have written to a folder of it."""
    home = environ.get("JAVA_HOME") or os.path.realpath("/usr/bin/java").removesuffix("/bin/java")
    for folder in ("lib", "jre/lib"):
        for name in ("jssecacerts", "cacerts"):
            yield f"{home}/{folder}/security/{name}", _USUAL_PASSWORD


def certificates_in(store: bytes, password: str) -> list[bytes]:
    """Those of a JKS or PKCS #12 file, in DER."""
    if store.startswith(_MAGIC):
        entries = re.finditer(rb"(?s)\0\x05X\.509(\0\0..)", store)
        return [store[e.end() : e.end() + int.from_bytes(e[1])] for e in entries]
    if not store:
        return []
    from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

    for tried in (None, password.encode()):
        with contextlib.suppress(ValueError):
            found = pkcs12.load_pkcs12(store, tried).additional_certs
            return [entry.certificate.public_bytes(Encoding.DER) for entry in found]
    return []


def java_truststore(certificates: Iterable[bytes]) -> bytes:
    """A JKS file, which opens with no password or with the usual one."""
    # The tag of a trusted certificate, its alias, its date, its type and its length.
    entries = [
        struct.pack(">IH6sQH5sI", 2, 6, b"%06d" % number, 0, 5, b"X.509", len(der)) + der
        for number, der in enumerate(dict.fromkeys(certificates))
    ]
    body = b"".join([_MAGIC, struct.pack(">II", 2, len(entries)), *entries])
    keyed = _USUAL_PASSWORD.encode("utf-16-be") + b"Mighty Aphrodite" + body
    return body + hashlib.sha1(keyed, usedforsecurity=False).digest()
