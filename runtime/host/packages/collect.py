"""Reads the settings of every tool: first the user's, and then those in the workspace."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from . import toml
from .cargo import add_cargo, project_toml
from .go import add_go
from .npm import add_npm, project_npmrc
from .python import add_pip, add_uv, pip_conf
from .settings import Source

_MAY_HAVE_LOGIN = r"(?i)://[^/\s]*@|token|secret-key|<pass|<httpHeaders"


def collect(user: Source, project_files: Iterable[str]) -> None:
    """Fills in `user.result`."""
    for add in (add_pip, add_uv, add_npm, add_cargo, add_go):
        add(user)
    _add_maven_options(user)
    for file in user.files("~/.m2/settings.xml"):
        from .maven import settings_xml

        try:
            user.result.files[".m2/settings.xml"] = settings_xml(file)
        except toml.MALFORMED:
            user.result.files[".m2/settings.xml"] = file.unreadable
    for file in replace(user, is_trusted=False).files(*project_files):
        try:
            shown = _stand_in(file)
        except toml.MALFORMED:
            shown = file.unreadable
        if shown is not None:
            user.result.stand_ins[os.path.realpath(file.path)] = shown.encode(errors="replace")


def _add_maven_options(user: Source) -> None:
    """Memory sizes and the like. A `-D` property may be anything, such as a proxy's password."""
    words = user.environ.get("MAVEN_OPTS", "").split()
    for word in words:
        if word.startswith("-Dmaven.repo.local="):
            user.move_cache("maven", word.partition("=")[2])
    if kept := [word for word in words if re.fullmatch(r"-X[\w:+=.-]+|--add-\w+=\S+", word)]:
        user.result.variables["MAVEN_OPTS"] = " ".join(kept)


def _stand_in(file: Source) -> str | None:
    name = os.path.basename(file.path)
    if name == ".npmrc":
        return project_npmrc(file)
    if not re.search(_MAY_HAVE_LOGIN, file.text):
        return None
    if name == "pip.conf":
        return pip_conf(file) if re.search(r"://[^/\s]*@", file.text) else None
    if name.endswith(".xml"):
        from .maven import project_xml

        return project_xml(file)
    return project_toml(file)
