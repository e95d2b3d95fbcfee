"""The packages that a skill declares, in `requirements.txt`, PEP 723 or `package.json`.

Guarantees: only packages by name are accepted. The user decides where they come from, so a URL,
a path or an option is left out, with a note.
"""

import codecs
import hashlib
import json
import os
import posixpath
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError

from ..content import is_auxiliary, list_files

MAX_BYTES = 4 << 20
MAX_TOTAL_BYTES = 8 << 20
MAX_PACKAGES = 2000
_MAX_NOTES = 20
_NAME = r"[A-Za-z0-9][\w.-]*+"
_PIP = re.compile(
    rf"(?a)pip:{_NAME}(?<!\.whl)(?<!\.zip)(?<!\.gz) *+(?:\[[\w ,.-]*+\])? *+"
    r"(?:[(<>=!~](?:[\w.*+!<>=~,()]| (?!-))*)?(?:;(?:[\w.<>=!~()'\",+]| (?!-)|(?<! )-)+)?"
    r"(?: ++--hash[= ]\w++:\w++)*"
)
_NODE_NAME = r"(?:@\w[\w.-]*+/)?\w[\w.-]*+"
_NPM = re.compile(rf"(?a)npm:{_NODE_NAME}(?:@(?:npm:{_NODE_NAME}@?)?(?!\.)[\w.^~<>=*|+ -]*+)?")
_INCLUDE = re.compile(r"(?:-r *|--requirement[= ] *)(\S+\.(?:txt|in))")
_SCRIPT = re.compile(r"^# /// script[ \t]*+\n((?:#(?: .*+)?\n)*?)# ///[ \t]*+$", re.MULTILINE)


@frozen
class DeclaredPackages:
    """The packages that one skill declares, and a digest of them."""

    packages: tuple[str, ...]
    node_lock: str
    """The `package-lock.json` beside its one `package.json`, if it has that."""
    digest: str
    notes: tuple[str, ...]


def is_package(text: str) -> bool:
    return bool(_PIP.fullmatch(text) or _NPM.fullmatch(text))


def name_of(package: str) -> str:
    """A package's name without its version, normalized as its index does."""
    found = re.match(rf"(?a)pip:{_NAME}|npm:{_NODE_NAME}", package)
    name = found[0].lower() if found else package
    return re.sub(r"[_.-]+", "-", name) if name.startswith("pip:") else name


class _Reader:
    """Reads each file of a skill once, however many symlinks and includes lead to it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._seen, self._left = folder, set[Path](), MAX_TOTAL_BYTES

    def new_text(self, path: str) -> str | None:
        if (real := _real(self.folder, path)) in self._seen:
            return None
        self._seen.add(real)
        self._left -= real.stat().st_size
        if self._left < 0:
            raise FumehoodError(f"a skill may declare them in {MAX_TOTAL_BYTES >> 20} MiB in all")
        return _text(real)


def declared_in(folder: Path) -> DeclaredPackages:
    paths = [path for path, *_ in list_files(folder) if not is_auxiliary(path)]
    packages: dict[str, None] = {}
    notes, manifests, reader = list[str](), [], _Reader(folder)
    for path in sorted(paths, key=lambda path: path.count("/")):
        name = posixpath.basename(path).lower()
        if name == "package.json":
            manifests.append(path)
        try:
            for place, package in _in_file(reader, path, name):
                if is_package(package):
                    packages[package] = None
                elif len(notes) < _MAX_NOTES:
                    notes.append(f"{place}: {package[4:104]} is left out: it is no package by name")
                if len(packages) > MAX_PACKAGES:
                    raise FumehoodError(f"a skill may declare {MAX_PACKAGES:,} packages")
        except (FumehoodError, ValueError, RecursionError) as error:
            notes.append(f"{path}: its packages cannot be read: {error}")
        if len(packages) > MAX_PACKAGES:
            break
    lock, locked = "", ""
    if len(manifests) == 1:
        beside = posixpath.join(posixpath.dirname(manifests[0]), "package-lock.json")
        try:
            lock, locked = (beside, _text(_real(folder, beside))) if beside in paths else ("", "")
        except (FumehoodError, ValueError) as error:
            notes.append(f"{beside} cannot be read: {error}")
    digest = hashlib.sha256(ascii((sorted(packages), locked)).encode()).hexdigest()
    return DeclaredPackages(
        tuple(packages), lock, digest if packages else "", tuple(notes[:_MAX_NOTES])
    )


def _in_file(reader: _Reader, path: str, name: str) -> Iterator[tuple[str, str]]:
    folder = reader.folder
    if name == "requirements.txt":
        yield from _requirements(reader, path)
    elif name == "package.json":
        manifest = {} if (text := reader.new_text(path)) is None else json.loads(text)
        for key in ("dependencies", "optionalDependencies"):
            wanted = manifest.get(key) or {} if isinstance(manifest, dict) else None
            if not isinstance(wanted, dict):
                raise FumehoodError(f"`{key}` should map names to versions")
            yield from ((path, f"npm:{package}@{version}") for package, version in wanted.items())
    elif (name.endswith(".py") or "." not in name) and not (folder / path).is_symlink():
        with open(folder / path, "rb") as file:
            head = file.read(1 << 14).decode("utf-8-sig", "replace").replace("\r\n", "\n")
        if block := _SCRIPT.search(head):
            table = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))
            if not isinstance(wanted := table.get("dependencies", []), list):
                raise FumehoodError("`dependencies` should be a list")
            line = head.count("\n", 0, block.start()) + 1
            yield from ((f"{path}:{line}", f"pip:{package}".strip()) for package in wanted)


def _requirements(reader: _Reader, path: str) -> Iterator[tuple[str, str]]:
    begun: list[str] = []
    for number, line in enumerate([*(reader.new_text(path) or "").splitlines(), ""], 1):
        line = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()  # noqa: PLW2901
        begun.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        text, place, begun = " ".join(" ".join(begun).split()), number + 1 - len(begun), []
        if include := _INCLUDE.fullmatch(text):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), include[1]))
            yield from _requirements(reader, other)
        elif text:
            yield f"{path}:{place}", f"pip:{text}"


def _real(folder: Path, path: str) -> Path:
    """Resolve a path within the skill. An outside file's lines would be sent to the index."""
    real = Path(os.path.realpath(folder / path))
    if not real.is_relative_to(folder) or not os.path.isfile(real):
        raise FumehoodError(f"{path} is no file of the skill's")
    if real.stat().st_size > MAX_BYTES:
        raise FumehoodError(f"{path} is over {MAX_BYTES >> 20} MiB")
    return real


def _text(real: Path) -> str:
    data = real.read_bytes()  # `pip freeze >` in PowerShell writes UTF-16, and pip reads it.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig")
