"""The certificate authorities that the user's settings files name.

Guarantees: neither a settings file nor what it names is one that a call could have written.
"""

import os
import re
from collections.abc import Iterator, Sequence

from fumehood.sandbox import leads_through, read_file

from .git_settings import Setting

_MAX_FILE = 1 << 20
_KEYS = {
    "~/.npmrc": "cafile",
    "~/.config/pip/pip.conf": "cert",
    "~/.pip/pip.conf": "cert",
    "/etc/pip.conf": "cert",
    "~/.cargo/config.toml": "cainfo",
    "~/.curlrc": "(?:--)?ca(?:cert|path)",
    "~/.condarc": "ssl_verify",
    "~/.aws/config": "ca_bundle",
}


def named_authorities(git_settings: Sequence[Setting], workspace: str) -> Iterator[str]:
    """Files and folders."""
    named = [
        (s.file, s.value) for s in git_settings if s.key in ("http.sslcainfo", "http.sslcapath")
    ]
    for name, key in _KEYS.items():
        file = os.path.expanduser(name)
        if os.access(file, os.F_OK):
            text = os.fsdecode(read_file(os.path.realpath(file), _MAX_FILE))
            values = re.findall(rf"""(?m)^[ \t]*{key}[ \t=:]+["']?([/~][^\0\r\n"']*)""", text)
            named += [(file, value.strip()) for value in values]
    for file, value in named:
        path = os.path.expanduser(value)
        if path.startswith("/") and not any(leads_through(p, workspace) for p in (file, path) if p):
            yield path
