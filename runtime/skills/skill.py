"""The `Skill` type, and loading one from its folder."""

import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError

from .content import Listing, digest_of, list_files
from .fields.restrictions import Restrictions
from .manifest import SkillManifest, manifest_in, read_manifest

PLUGIN = "plugin:"
"""A whole plugin is a `Skill` too, whose name has this prefix."""
INFLUENCED_BY = "influenced-by"
"""A key in a learned skill's metadata. Any skill may set it, since it only restricts."""


@frozen
class Skill:
    """A loaded skill: its text, its source and the digest of its content."""

    name: str
    description: str
    folder: Path
    """With symlinks resolved."""
    digest: str
    body: str = field(repr=False)
    allowed_tools: tuple[str, ...]
    """The tools that it requests. This grants nothing."""
    metadata: Mapping[str, Any]
    warnings: tuple[str, ...]
    installed: bool
    folder_name: str = field(repr=False, compare=False)
    """The name of the folder that it was found under, before symlinks are resolved."""
    file_listing: Listing = field(repr=False, compare=False)
    source: str = ""
    """Where it was installed from; or else its folder."""
    requires: tuple["Skill", ...] = ()
    """The installed skills that it depends on, directly or not."""
    environment: Path | None = None
    """The folder of its packages, if they have been built."""
    policy_files: tuple[Path, ...] = ()
    """The draft policy that the user accepted for this exact content, if any."""
    lacks: tuple[str, ...] = ()
    """Sentences about the programs and packages that it seems to need, and would not find."""
    implicit: bool = True
    """The model may choose it. Its author can rule that out."""
    in_store: bool = field(default=False, repr=False, compare=False)
    """It is in the registry's store, so its content must not change."""
    positional: bool = field(default=False, repr=False, compare=False)
    chosen: bool = field(default=True, repr=False)
    """The user chose it, not the model."""
    bundled_with: tuple["Skill", ...] = field(default=(), repr=False)
    """The other members of its bundle."""
    plugin: "Skill | None" = field(default=None, repr=False)
    """The plugin that it is a part of."""
    restrictions: Restrictions = field(default_factory=Restrictions, repr=False, compare=False)
    arguments: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The names of its arguments."""
    hooks: object = field(default=None, repr=False, compare=False)
    """Those of its front matter, as they are written."""
    is_agent: bool = field(default=False, repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """What it adds to a chain: itself, the skills that it requires, and its bundle."""
        own = (replace(skill.subject, chosen=self.chosen) for skill in (*self.requires, self))
        return tuple(
            dict.fromkeys((*own, *(s for other in self.bundled_with for s in other.subjects)))
        )

    @property
    def subject(self) -> Subject:
        if self.plugin:  # What is denied to `skill:*` is denied to a plugin's skills as well.
            return replace(self.plugin.subject, chosen=self.chosen, alias=f"skill:{self.name}")
        if self.name.startswith(PLUGIN):
            return Subject(self.name, self.source, self.digest, True, self.chosen)
        # The alias stops a skill from evading a deny by declaring a name other than its folder's.
        alias = f"skill:{self.folder_name}" if self.folder_name != self.name else ""
        name = f"skill:{self.name}"
        raw = self.metadata.get(INFLUENCED_BY)
        influences = raw.lower().replace(",", " ") if isinstance(raw, str) else ""
        facts = (self.source, self.digest, self.installed, self.chosen)
        return Subject(name, *facts, alias, influences)


def load(
    path: Path,
    *,
    installed: bool = False,
    manifest: SkillManifest | None = None,
    state: Path | None = None,
) -> Skill:
    """Load a skill from its folder or its SKILL.md. `manifest` is that file, already parsed.

    With `state`, its front matter is cached there.
    """
    named = Path(os.path.abspath(path))
    named = named.parent if named.name.lower() == "skill.md" and not named.is_dir() else named
    if not os.path.isdir(named):
        raise FumehoodError(f"there is no skill at {path}: no such folder")
    folder = named.resolve()
    if (file := manifest_in(folder)) is None:
        raise FumehoodError(f"there is no skill at {path}: the folder has no SKILL.md")
    manifest, listing = manifest or read_manifest(file, named.name, state), list_files(folder)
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
        folder_name=named.name.lower(),
        file_listing=listing,
        source=str(folder),
        implicit=manifest.implicit,
        positional=manifest.positional,
        restrictions=manifest.restrictions,
        arguments=manifest.arguments,
        hooks=manifest.hooks,
    )


def reloaded(skill: Skill) -> Skill:
    """The skill with the digest of its current content. Its name stays the same."""
    if skill.requires:
        skill = replace(skill, requires=tuple(map(reloaded, skill.requires)))
    if skill.bundled_with:
        skill = replace(skill, bundled_with=tuple(map(reloaded, skill.bundled_with)))
    if skill.plugin:
        return replace(skill, plugin=reloaded(skill.plugin))
    if skill.in_store and not skill.folder.is_dir():
        raise FumehoodError(f"this version of {skill.name} is no longer installed")
    listing = list_files(skill.folder)
    if listing == skill.file_listing:
        return skill
    digest = digest_of(skill.folder, listing)
    if skill.in_store and digest != skill.digest:
        raise altered_error(skill.name)
    return replace(skill, digest=digest, file_listing=listing)


def altered_error(name: str) -> FumehoodError:
    message = f"the files of {name} are no longer those that were installed"
    kind = "plugin" if name.startswith(PLUGIN) else "skill"
    command = f"{kind} update {name.removeprefix(PLUGIN)}"
    return FumehoodError(message, fix=f"see the difference, and mend it: fumehood {command}")


def subject_name(name: str) -> str:
    """The name in a policy's `who`. A plugin's name has its prefix already."""
    return name if name.startswith(PLUGIN) else f"skill:{name}"
