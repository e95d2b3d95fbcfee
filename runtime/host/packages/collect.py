"""Reads the settings of every tool: first the user's, and then those in the workspace.

A tool's module is imported only if it may have settings, which keeps the start short.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from .settings import MALFORMED, Source

_LOGIN_IN_URL = r"://[^/\s]*@"
_LOGIN = rf"(?im){_LOGIN_IN_URL}|(^|[\s.,{{])\W?(token|secret-key)\W?\s*=|<pass|<httpHeaders"


def collect(user: Source, project_files: Iterable[str]) -> None:
    """Fills in `user.result`."""
    own, system = user.config_home, user.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")

    def has(prefixes: tuple[str, ...], *paths: str) -> bool:
        return any(name.upper().startswith(prefixes) for name in user.environ) or any(
            user.files(*paths)
        )

    names = ("pip/pip.conf", "uv/uv.toml")
    python = [f"{top}/{name}" for top in (own, "/etc", *system) for name in names]
    prefixes = filter(None, map(user.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    if has(("PIP_", "UV_"), *python, *(f"{top}/pip.conf" for top in ("/etc", "~/.pip", *prefixes))):
        from .python import add_pip, add_uv

        add_pip(user)
        add_uv(user)
    if has(
        ("NPM_CONFIG_",), "~/.npmrc", *(f"{top}/etc/npmrc" for top in ("", "/usr", "/usr/local"))
    ):
        from .npm import add_npm

        add_npm(user)
    if has(
        ("CARGO_",), *(f"~/.cargo/{n}{e}" for n in ("config", "credentials") for e in ("", ".toml"))
    ):
        from .cargo import add_cargo

        add_cargo(user)
    if has(("GO", "CGO_"), f"{own}/go/env"):
        from .go import add_go

        add_go(user)
    if has(("MAVEN_OPTS",), "~/.m2/settings.xml"):
        from .maven import add_maven

        add_maven(user)
    for file in replace(user, is_trusted=False).files(*project_files):
        try:
            shown = _stand_in(file)
        except MALFORMED:
            shown = file.unreadable
        if shown is not None:
            user.result.stand_ins[os.path.realpath(file.path)] = shown.encode(errors="replace")


def _stand_in(file: Source) -> str | None:
    """None if it has no login, and so is shown as it is."""
    name = os.path.basename(file.path)
    if name == ".npmrc":
        from .npm import project_npmrc

        return project_npmrc(file)
    if not re.search(_LOGIN_IN_URL if name == "pip.conf" else _LOGIN, file.text):
        return None
    if name == "pip.conf":
        from .python import pip_conf

        return pip_conf(file)
    if name.endswith(".xml"):
        from .maven import project_xml

        return project_xml(file)
    from .cargo import project_toml

    return project_toml(file)
