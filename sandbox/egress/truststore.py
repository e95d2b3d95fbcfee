"""Certificates in the form that Java reads."""

import base64
import re
import struct


def java_truststore(bundle: bytes) -> bytes:
    """A JKS file of a PEM bundle. With no password given, Java does not check its last 20 bytes."""
    certificates = re.findall(rb"-----BEGIN CERTIFICATE-----([^-]+)", bundle)
    parts = [struct.pack(">III", 0xFEEDFEED, 2, len(certificates))]
    for number, der in enumerate(map(base64.b64decode, certificates)):
        # The tag of a trusted certificate, its alias, its date, its type and its length.
        parts += [struct.pack(">IH6sQH5sI", 2, 6, b"%06d" % number, 0, 5, b"X.509", len(der)), der]
    return b"".join(parts) + bytes(20)
