"""A skill: its name, its source and the digest of its content."""

import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError

from .digest import Listing, digest_of, list_files
from .manifest import manifest_in, read_manifest

PLUGIN = "plugin:"
"""A whole plugin is a `Skill` too, whose name starts so."""
INFLUENCED_BY = "influenced-by"
"""In a learned skill's metadata. Any skill may say it, since it only restricts."""


@frozen
class Skill:
    name: str
    description: str
    folder: Path
    """With every link resolved."""
    digest: str
    body: str = field(repr=False)
    allowed_tools: tuple[str, ...]
    """What it asks for, which is never a grant."""
    metadata: Mapping[str, Any]
    warnings: tuple[str, ...]
    installed: bool
    _called: str = field(repr=False, compare=False)
    _listing: Listing = field(repr=False, compare=False)
    source: str = ""
    """Where it was installed from; or else its folder."""
    requires: tuple["Skill", ...] = ()
    """The installed skills that it works through, directly or not."""
    environment: Path | None = None
    """The folder of its packages, if they have been built."""
    policy_files: tuple[Path, ...] = ()
    """The draft policy that the person accepted for this very content, if they did."""
    lacks: tuple[str, ...] = ()
    """Sentences about the programs and packages that it seems to need, and would not find."""
    implicit: bool = True
    """The model may choose it. Its author can rule that out."""
    _stored: bool = field(default=False, repr=False, compare=False)
    _positional: bool = field(default=False, repr=False, compare=False)
    _chosen: bool = field(default=True, repr=False)
    """By the person, and not by the model."""
    _company: tuple["Skill", ...] = field(default=(), repr=False)
    """The other members of its bundle."""
    _plugin: "Skill | None" = field(default=None, repr=False)
    """The one that it is a part of."""
    _tools: tuple[str, ...] = field(default=(), repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """Its part of a chain. The code of the skills that it requires acts too."""
        own = (replace(skill.subject, chosen=self._chosen) for skill in (*self.requires, self))
        return tuple(dict.fromkeys((*own, *(s for other in self._company for s in other.subjects))))

    @property
    def subject(self) -> Subject:
        if self._plugin:  # What is denied to `skill:*` is denied to a plugin's skills as well.
            return replace(self._plugin.subject, chosen=self._chosen, alias=f"skill:{self.name}")
        if self.name.startswith(PLUGIN):
            return Subject(self.name, self.source, self.digest, True, self._chosen)
        # Or a skill could slip a deny by giving itself another name than it is found under.
        alias = f"skill:{self._called}" if self._called != self.name else ""
        name = f"skill:{self.name}"
        written = self.metadata.get(INFLUENCED_BY)
        forebears = written.lower().replace(",", " ") if isinstance(written, str) else ""
        facts = (self.source, self.digest, self.installed, self._chosen)
        return Subject(name, *facts, alias, forebears)


def load(path: Path, *, installed: bool = False) -> Skill:
    """From a skill's folder, or its SKILL.md."""
    named = Path(os.path.abspath(path))
    named = named.parent if named.name.lower() == "skill.md" and not named.is_dir() else named
    if not os.path.isdir(named):
        raise FumehoodError(f"there is no skill at {path}: no such folder")
    folder = named.resolve()
    if (file := manifest_in(folder)) is None:
        raise FumehoodError(f"there is no skill at {path}: the folder has no SKILL.md")
    manifest, listing = read_manifest(file, named.name), list_files(folder)
    return Skill(
        name=manifest.name,
        description=manifest.description,
        folder=folder,
        digest=digest_of(folder, listing),
        body=manifest.body,
        allowed_tools=manifest.allowed_tools,
        metadata=manifest.metadata,
        warnings=manifest.warnings,
        installed=installed,
        _called=named.name.lower(),
        _listing=listing,
        source=str(folder),
        implicit=manifest.implicit,
        _positional=manifest.positional,
    )


def reloaded(skill: Skill) -> Skill:
    """With the digest of what its folder holds now. It keeps the name that it was chosen by."""
    if skill.requires:
        skill = replace(skill, requires=tuple(map(reloaded, skill.requires)))
    if skill._company:
        skill = replace(skill, _company=tuple(map(reloaded, skill._company)))
    if skill._plugin:
        return replace(skill, _plugin=reloaded(skill._plugin))
    if skill._stored and not skill.folder.is_dir():
        raise FumehoodError(f"this version of {skill.name} is no longer installed")
    listing = list_files(skill.folder)
    if listing == skill._listing:
        return skill
    digest = digest_of(skill.folder, listing)
    if skill._stored and digest != skill.digest:
        raise altered(skill.name)
    return replace(skill, digest=digest, _listing=listing)


def altered(name: str) -> FumehoodError:
    message = f"the files of {name} are no longer those that were installed"
    command = (
        f"plugin update {name[len(PLUGIN) :]}"
        if name.startswith(PLUGIN)
        else f"skill update {name}"
    )
    return FumehoodError(message, fix=f"see the difference, and mend it: fumehood {command}")
