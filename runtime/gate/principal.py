"""Who acts beside `agent`, and what they bring into the sandbox."""

from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.sandbox import Mount

if TYPE_CHECKING:
    from fumehood.runtime.skills import Skill


@frozen
class Principal:
    """A skill, plugin or MCP server, with the folders and variables that its sandbox gets."""

    skill: "Skill | None" = None
    others: tuple[Subject, ...] = ()
    """A plugin or a server. They come after the skill in the chain."""
    folders: tuple[Path, ...] = ()
    """Shown read-only at their own paths, as a skill's is. Every link is resolved."""
    variables: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    workspace: str | None = None
    """For a service that has no use for the real one: the folder that it sees instead."""
    _reloaded: "list[Skill]" = field(default_factory=list, init=False, compare=False, repr=False)

    @property
    def subjects(self) -> tuple[Subject, ...]:
        return (*(self.skill.subjects if self.skill else ()), *self.others)

    @property
    def own_folders(self) -> tuple[str, ...]:
        return tuple(map(str, (*self.folders, *([self.skill.folder] if self.skill else ()))))

    def reloaded(self) -> "Principal":
        """With the digest of what its skill's folder holds now."""
        if skill := self.latest.skill:
            from fumehood.runtime.skills import reloaded

            self._reloaded[:] = [reloaded(skill)]  # Unchanged files are then not hashed again.
        return self.latest

    @property
    def latest(self) -> "Principal":
        """As it was last reloaded."""
        return replace(self, skill=self._reloaded[0]) if self._reloaded else self

    def bare(self) -> "Principal":
        """A package must not stand in for the programs of the runtime's own command."""
        return replace(self, skill=replace(self.skill, environment=None)) if self.skill else self

    def mounts_and_env(self, path: str, user_home: str) -> tuple[list[Mount], dict[str, str]]:
        """Its mounts and its variables. `path` is the PATH that the sandbox would have without."""
        mounts: list[Mount] = []
        variables: Mapping[str, str] = {}
        if self.skill:
            from fumehood.runtime.skills import mounts_and_env

            mounts, variables = mounts_and_env(self.skill, path, user_home)
        mounts += [Mount(str(folder), str(folder), toolchain=True) for folder in self.folders]
        return [*mounts, *self.mounts], {**variables, **self.variables}
