"""Finding which of the host's files a command lacked, and the pattern of a rule that shows them.

A complaint often names only a program, a library or a link. So what that leads to on the host is
looked up too. Nothing of those files but a path is ever told.
"""

import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping

from fumehood.sandbox import is_public, within

_NO_PROGRAM = re.compile(r"([^\s:'\"]+)['\"]?: (?:command not found|not found|No such file)")
_NO_LIBRARY = re.compile(
    r"(?:(\S+): error while loading shared libraries: )?([\w.+-]+): cannot open sh"
)
_NAMED_FOLDER = re.compile(rb"(?<=[\0:])(?:/|\$ORIGIN)[\w./+-]*(?=[\0:])")
_SIBLINGS = 3
_SEARCHED_BYTES = 1 << 20


def programs_in(line: str) -> list[str]:
    return _NO_PROGRAM.findall(line)[:10]


def needed_by(program: str, root: str) -> Iterator[str]:
    """The file that the host runs for a program's name, and its interpreter."""
    path = os.path.join(root, program) if "/" in program else shutil.which(program)
    if path and os.access(path, os.X_OK):
        yield os.path.realpath(path)
        if interpreter := re.match(rb"#! ?(/[^\s\0]+)", _start(path, 256)):
            yield os.fsdecode(interpreter[1])


def libraries_in(line: str, root: str) -> Iterator[str]:
    """Where the host's loader finds a library: by the program's own run path, or by its cache."""
    for program, library in _NO_LIBRARY.findall(line)[:10]:
        binary = next(needed_by(program, root), "") if program else ""
        named = _NAMED_FOLDER.findall(_start(binary, _SEARCHED_BYTES))[:200]
        folders = [os.fsdecode(f).replace("$ORIGIN", os.path.dirname(binary)) for f in named]
        folders += os.environ.get("LD_LIBRARY_PATH", "").split(":")
        cached = _NAMED_FOLDER.findall(_start("/etc/ld.so.cache", _SEARCHED_BYTES))
        paths = [*(f"{folder}/{library}" for folder in folders), *map(os.fsdecode, cached)]
        found = (p for p in paths if p.endswith(f"/{library}") and os.path.isfile(p))
        if path := next(found, None):
            yield os.path.normpath(path)


def is_closed_to_others(path: str) -> bool:
    """Whether we may read it outside only as its owner, or as root."""
    return os.access(path, os.R_OK) and not is_public(os.path.realpath(path))


def patterns_for(paths: list[str], home: str) -> Mapping[str, str]:
    """For each path, what a `read` rule should name so that the command gets further."""
    neighbours = Counter(map(os.path.dirname, paths))
    found = {}
    for path in paths:
        folder, name = os.path.split(path)
        if os.path.isdir(path):
            folder = path
        elif os.path.basename(folder) in ("bin", "sbin") and os.access(path, os.X_OK):
            folder = os.path.dirname(folder)  # A program needs the rest of its installation.
        elif neighbours[folder] < _SIBLINGS and not re.search(r"\.so(\.|$)", name):
            folder = "/"
        personal = (f"{home}/{name}" for name in (".config", ".local/share", ".cache"))
        is_wide = folder.count("/") < 2 or any(within(top, folder) for top in personal)
        found[path] = path if is_wide and folder != path else f"{folder}/**"
    return found


def _start(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(size)
    return b""
