"""The lock file, which lets a teammate install the same bytes. Its content is untrusted."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from fumehood.policy.files.document import read_yaml
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills.installed.database import Origin, Version
from fumehood.sandbox import within
from fumehood.sandbox.scratch import write_atomically

from .fetcher import NAME
from .sources import checked_origin

DEFAULT = ".fumehood/skills.lock"
MAX_BYTES = 4 << 20
_VERSION = "1"


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")
    via: Literal["folder", "archive", "git"]
    location: str
    path: str = ""
    ref: str = ""
    commit: str = ""
    digest: Annotated[str, StringConstraints(pattern=r"^sha256:[0-9a-f]{64}$")]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")
    version: str
    skills: dict[str, _Entry]


def write_lock(file: Path, versions: Iterable[Version], workspace: str) -> list[str]:
    """Returns the names of the skills whose source is on this machine alone."""
    skills, local = {}, []
    for version in sorted(versions, key=lambda version: version.name):
        origin = version.origin
        if within(origin.location, workspace):
            origin = replace(origin, location=f"./{os.path.relpath(origin.location, workspace)}")
        if origin.location.startswith(("/", "file:")):
            local.append(version.name)
        skills[version.name] = {k: v for k, v in asdict(origin).items() if v}
        skills[version.name]["digest"] = version.digest
    text = json.dumps({"version": int(_VERSION), "skills": skills}, indent=2, ensure_ascii=False)
    if not text.replace("\n", "").isprintable():
        raise FumehoodError("a source's name is not plain text, so it cannot be locked")
    write_atomically(file, f"{text}\n".encode())
    return local


def read_lock(file: Path, workspace: str) -> dict[str, tuple[Origin, str]]:
    """Each name, with its origin and its digest."""
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        message = f"{file} is not a file, or is over {MAX_BYTES >> 20} MiB"
        raise FumehoodError(message, fix="`fumehood skill lock` writes one")
    document = read_yaml(file.read_bytes(), str(file))  # As YAML, to get line numbers.
    plain = document.plain()
    if not isinstance(plain, dict) or plain.get("version") != _VERSION:
        raise FumehoodError(f"{file}:1: this fumehood reads lock files of version {_VERSION}")
    try:
        entries = _File.model_validate(plain).skills
    except ValidationError as error:
        first = error.errors()[0]
        place = f"{file}:{document.line_of(first['loc'])}"
        raise FumehoodError(f"{place}: {first['loc'][-1]}: {first['msg']}") from None
    found = {}
    for name, entry in entries.items():
        try:
            found[name] = _origin(name, entry, workspace), entry.digest
        except FumehoodError as error:
            raise FumehoodError(f"{file}:{document.line_of(('skills', name))}: {error}") from None
    return found


def _origin(name: str, entry: _Entry, workspace: str) -> Origin:
    location = entry.location
    if location.startswith(("./", "/")) and entry.via != "git" and "\0" not in location:
        location = os.path.realpath(os.path.join(workspace, location))
    if not NAME.fullmatch(name):
        raise FumehoodError(f"{name!r} is not the name of a skill")
    if entry.via == "git" and not entry.commit:
        raise FumehoodError(f"{name} has no commit")
    return checked_origin(Origin(entry.via, location, entry.path, entry.ref, entry.commit))
