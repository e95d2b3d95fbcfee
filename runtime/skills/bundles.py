"""Bundles: several skills under one `/name`. Only the user defines them, never a workspace."""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.result import listed
from fumehood.runtime.state.policies import user_home
from fumehood.runtime.state.state import PathLike, open_state, places, workspace_at

from .catalog import list_skills
from .yaml_file import MAX_BYTES, StringList, read_yaml_model

MAX_MEMBERS = 32


class _File(BaseModel):
    version: Literal["1"] = "1"
    name: str | None = None
    description: str | None = None
    instruction: str | None = None
    skills: StringList


@frozen
class Bundle:
    """A named set of skills, as its YAML file defines it."""

    name: str
    path: Path
    skills: tuple[str, ...] = ()
    description: str = ""
    instruction: str = ""
    """The user's own text, which the model gets after the skills' texts."""
    error: str | None = None


@explained()
def list_bundles(*, home: PathLike | None = None) -> list[Bundle]:
    """Every bundle, including unreadable ones. Of two with one name, the first is used."""
    folders = (places(home)[0] / "bundles", Path(user_home(), ".hermes/skill-bundles"))
    files = (file for folder in folders for file in sorted(folder.glob("[!.]*")))
    return [_read(f) for f in files if f.suffix.lower() in (".yaml", ".yml") and f.is_file()]


@explained()
def create_bundle(
    name: str,
    skills: Sequence[str],
    workspace: PathLike = ".",
    *,
    description: str = "",
    instruction: str = "",
    replace: bool = False,
    home: PathLike | None = None,
) -> Bundle:
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name := name.lower()):
        raise FumehoodError(f"{name!r} cannot name a bundle: use up to 64 letters, digits and -")
    members = _members([skills] if isinstance(skills, str) else skills, name)
    known = {entry.name for entry in list_skills(workspace, home=home)}
    if absent := [member for member in members if member not in known]:
        raise FumehoodError(f"there is no skill called {listed(absent)}", fix="fumehood skill list")
    with closing(open_state(home, workspace_at(workspace))) as state:
        old = [b.path for b in list_bundles(home=home) if b.name == name and _is_ours(b, home)]
        file = old[0] if old else state.folder / "bundles" / f"{name}.yaml"
        if file.exists() and not (replace and old):
            raise FumehoodError(f"{file} is there already", fix="to replace it, add --replace")
        fields = {"name": name, "description": description, "instruction": instruction}
        lines = ["version: 1", f"skills: {json.dumps(members, ensure_ascii=False)}"]
        lines += [f"{key}: {_quoted(text)}" for key, text in fields.items() if text]
        if len(data := "\n".join([*lines, ""]).encode(errors="replace")) > MAX_BYTES:
            raise FumehoodError(f"a bundle may be at most {MAX_BYTES >> 20} MiB")
        file.parent.mkdir(exist_ok=True)
        replace_file(file, data)
    return _read(file)


@explained()
def remove_bundle(name: str, *, home: PathLike | None = None) -> None:
    """Delete a bundle's file. Its skills stay installed."""
    if (bundle := bundle_named(name, home)) is None:
        raise FumehoodError(f"there is no bundle called {name!r}", fix="fumehood bundle list")
    if not _is_ours(bundle, home):
        raise FumehoodError(f"{name} is another agent's bundle", fix=f"delete {bundle.path}")
    bundle.path.unlink()


def bundle_named(name: str, home: PathLike | None) -> Bundle | None:
    return next((b for b in list_bundles(home=home) if b.name == name.lower()), None)


def _is_ours(bundle: Bundle, home: PathLike | None) -> bool:
    return bundle.path.parent == places(home)[0] / "bundles"


def _quoted(text: str) -> str:
    import yaml

    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=1 << 30).strip()


def _members(names: Sequence[str], place: object) -> tuple[str, ...]:
    split = (part for name in names for part in re.split(r"[\s,]+", name.lower()))
    members = tuple(dict.fromkeys(part.lstrip("/") for part in split if part))
    if not 0 < len(members) <= MAX_MEMBERS:
        raise FumehoodError(f"{place}: a bundle has from 1 to {MAX_MEMBERS} skills")
    return members


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name.lower()).strip("-")


def _read(file: Path) -> Bundle:
    try:
        _, parsed = read_yaml_model(str(file), _File)
        members = _members(parsed.skills, file)
    except FumehoodError as error:
        return Bundle(_slug(file.stem), file, error=str(error))
    texts = ((text or "").strip() for text in (parsed.description, parsed.instruction))
    return Bundle(_slug(parsed.name or "") or _slug(file.stem), file, members, *texts)
