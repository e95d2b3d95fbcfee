"""The files of an installation in which its user may keep a registry's login."""

import os
import re
from collections.abc import Iterator

from ..git.scrubbed import Form, ScrubbedFile
from ..spec import Mount
from .snapshot import TOOL_SETTINGS, TreeSnapshot, join
from .version_managers import shown_text

_IN_PREFIX = ("etc/npmrc", ".condarc", "pip.conf")
_LOGIN = rb"(?i)_auth|password|token|://[^/\s]+@|/t/"


def stand_ins(
    mounts: list[Mount], searched: list[tuple[Mount, TreeSnapshot]]
) -> Iterator[tuple[str, ScrubbedFile | None]]:
    """Each file to hide, with what to show in its place if its program needs the rest."""
    for mount in mounts:
        if mount.toolchain and mount.path.endswith("mise.toml"):
            yield mount.path, _stand_in(shown_text(mount.path))
    files = [f"{top}/{name}" for top in ("/usr", "/usr/local") for name in _IN_PREFIX]
    for tree in (tree for mount, tree in searched if mount.search_depth is not None):
        files += [
            f"{tree.root}/{join(f, name)}" for name in TOOL_SETTINGS for f in tree.holding(name)
        ]
    for file in (os.path.realpath(f) for f in files if os.access(f, os.R_OK) and os.path.isfile(f)):
        with open(file, "rb") as settings:
            text = settings.read(1 << 16)
        if re.search(_LOGIN, text) and file.endswith(".xml"):  # Maven refuses an empty one.
            from ..system.logins import without_logins

            yield file, _stand_in(without_logins(text) or b"")
        elif re.search(_LOGIN, text):
            yield file, None


def _stand_in(text: bytes) -> ScrubbedFile:
    return ScrubbedFile(Form.TEXT, None, text, 0o444, 0)
