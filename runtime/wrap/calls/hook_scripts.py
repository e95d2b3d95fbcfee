"""Showing a hook of the person's own the scripts that it names.

Guarantees: no hidden file is shown, nor one of the program's own settings, which may hold keys.
"""

import os
import re
import shlex
from collections.abc import Sequence

from fumehood.policy import ReadAccess
from fumehood.runtime.gate import Gate
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import COPIED_FOLDERS, SYSTEM_FOLDERS, Mount, leads_through, within

_HOME = r"""(?:(?<![^\s='">])~|"\$\{?HOME\}?"|\$HOME|\$\{HOME\})"""
_REST = r"""/[^\s'";|&<>()`$]+"""
_IN_HOME = re.compile(rf"""(?P<written>>\s*"?)?{_HOME}(?P<rest>{_REST})""")
_PATH = re.compile(rf"""(?<![\w$}}/.:-]){_REST}|(?<=['"])/[^'"$]+(?=['"])""")
_SHOWN = (*SYSTEM_FOLDERS, *COPIED_FOLDERS, "/proc", "/dev", "/sys")


def with_scripts(
    command: str | Sequence[str], gate: Gate, config: str, managed: str
) -> tuple[str | list[str], list[Mount]]:
    """A sandbox has a home of its own. So `~` is spelled out for a script, and for a log the
    folder is made there. `config` and `managed` hold the program's settings."""
    home, logs = user_home(), list[str]()

    def spelled(found: re.Match[str]) -> str:
        if found["written"]:
            logs.append(f'mkdir -p "$HOME"{shlex.quote(os.path.dirname(found["rest"]))}; ')
        is_script = not found["written"] and os.path.isfile(home + found["rest"])
        return home + found["rest"] if is_script else found[0]

    if not isinstance(command, str):
        words = [_IN_HOME.sub(spelled, word) for word in command]
        return words, _mounts(words, gate, config, managed)
    line = _IN_HOME.sub(spelled, command)
    return "".join(logs) + line, _mounts(_PATH.findall(line), gate, config, managed)


def _mounts(paths: Sequence[str], gate: Gate, config: str, managed: str) -> list[Mount]:
    """A script in a folder of hooks brings that folder."""
    mounts = {}
    access = ReadAccess(gate.policies.current(), gate.chain())
    for path in (os.path.normpath(p) for p in paths if p.startswith("/") and os.path.isfile(p)):
        folder, names = os.path.dirname(path), (path, os.path.realpath(path))
        is_settings = path.endswith((".json", ".toml")) and folder in (config, user_home(), managed)
        is_hidden = any(access.hides(n, is_folder=False, on_purpose=True) for n in names)
        is_shown = any(within(path, top) for top in _SHOWN) and not within(path, managed)
        if not (is_settings or is_hidden or is_shown or leads_through(path, gate.root)):
            is_below = any(within(folder, f"{config}/{name}") for name in ("hooks", "scripts"))
            place = folder if is_below or os.path.basename(folder) == "hooks" else path
            if not within(gate.root, real := os.path.realpath(place)):
                mounts[place] = Mount(real, place, toolchain=True)
    return list(mounts.values())
