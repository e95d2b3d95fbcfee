"""What a sandbox sees of /sys: the processors, their caches and memory nodes, and page sizes.

No device is among them, and so no serial number or network address.
"""

import contextlib
import os
import re
import stat

from .survey import FOLDER, Entry, Survey

_TOPS = ("devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage")
_FOLDERS = re.compile(
    r"(?:cpu|node|index|policy)\d+|cache|topology|cpufreq|smt|vulnerabilities|regs|identification"
)
_SKIPPED = re.compile(r"uevent|ppin|numastat|vmstat")


def survey_processors(top: str) -> Survey:
    found = Survey()
    for folder in (f"{top}/{name}" for name in _TOPS):
        if os.path.isdir(folder):
            found.entries |= {folder[: m.start()]: FOLDER for m in re.finditer("/", folder)}
            _add(folder, found.entries)
    found.entries = {path: e for path, e in found.entries.items() if path.startswith(top + "/")}
    return found


def _add(folder: str, entries: dict[str, Entry]) -> None:
    entries[folder] = FOLDER
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        with contextlib.suppress(OSError):  # Some files cannot be read on some machines.
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISREG(mode) and mode & stat.S_IROTH and not _SKIPPED.fullmatch(entry.name):
                with open(entry, "rb", 0) as file:
                    entries[entry.path] = Entry(mode & ~0o222, file.read())
            elif stat.S_ISLNK(mode) and _FOLDERS.fullmatch(entry.name):
                entries[entry.path] = Entry(mode, os.fsencode(os.readlink(entry)))
            elif stat.S_ISDIR(mode) and _FOLDERS.fullmatch(entry.name):
                _add(entry.path, entries)
