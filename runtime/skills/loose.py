"""Skills that are used where they lie: put in the state by hand, or in an agent's folder.

What a SKILL.md says is kept in `cache`, and counts for as long as the file and its folder have
not changed. So a warm search reads no file, and is never stale.
"""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import within
from fumehood.sandbox.scratch import write_atomically

from .manifest import manifest_in, read_manifest

_AGENT_FOLDERS = (".agents/skills", ".claude/skills", ".codex/skills", ".hermes/skills")
IN_WORKSPACE = len(_AGENT_FOLDERS)
"""So many of the roots, at their end."""
_MAX_DEPTH = 4
_MAX_FOLDERS = 20_000
_VERSION = 1
_TICK_NS = 20_000_000  # A file can change twice within one step of its clock.

Seen = set[tuple[int, int]]


@frozen
class Found:
    name: str
    description: str
    path: Path
    installed: bool
    warnings: tuple[str, ...] = ()
    error: str | None = None
    shadowed_by: Path | None = None
    source: str | None = None
    """These three are known of a skill that `install` put there; the commit, if it has one."""
    commit: str | None = None
    digest: str | None = None
    implicit: bool = True
    """The model may choose it."""
    plugin: str | None = None


class Heading(NamedTuple):
    """Lighter than a `Found`, since there may be thousands."""

    path: str
    name: str
    description: str = ""
    warnings: tuple[str, ...] = ()
    implicit: bool = False
    error: str | None = None

    def found(self, installed: bool) -> Found:
        facts = (self.name, self.description, Path(self.path), installed, tuple(self.warnings))
        return Found(*facts, self.error, implicit=self.implicit)


def learned_in(workspace: str, state: Path) -> Path:
    """Where a review's skills go. They are this workspace's, and do not count as installed."""
    return state / "learned" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def roots(workspace: str, state: Path) -> list[Path]:
    mine = [Path(user_home(), name) for name in (*_AGENT_FOLDERS, ".openclaw/skills")]
    mine.append(learned_in(workspace, state))
    return [state / "skills", *mine, *(Path(workspace, name) for name in _AGENT_FOLDERS)]


def loose_skills(workspace: str, state: Path) -> list[Found]:
    return [heading.found(installed) for heading, installed in loose_headings(workspace, state)]


def loose_headings(workspace: str, state: Path) -> Iterator[tuple[Heading, bool]]:
    """Each with whether it counts as installed."""
    seen: Seen = set()
    for number, root in enumerate(every := roots(workspace, state)):
        if not os.path.isdir(root):
            continue
        file = state / "cache" / f"skills-{hashlib.sha256(bytes(root)).hexdigest()[:24]}.json"
        kept, fresh = _recalled(file), dict[str, Any]()
        is_hostile = number >= len(every) - IN_WORKSPACE
        headings = list(_below(str(root), seen, kept, fresh, workspace if is_hostile else "/"))
        if fresh != kept and (state / "scratch").is_dir():  # No state is made where there is none.
            with contextlib.suppress(OSError):
                write_atomically(file, json.dumps({"version": _VERSION, "skills": fresh}).encode())
        yield from ((heading, number == 0) for heading in headings)


def skills_below(root: Path) -> list[Found]:
    return [heading.found(False) for heading in _below(str(root), set(), {}, {}, "/")]


def _recalled(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(file.read_bytes())
        if kept["version"] == _VERSION:
            return dict(kept["skills"])
    return {}


def _below(
    root: str, seen: Seen, kept: dict[str, Any], fresh: dict[str, Any], bound: str
) -> Iterator[Heading]:
    """The model may not choose one that links lead to from beyond `bound`.

    Or a workspace could have any file of the person's read to it.
    """

    def headed(heading: Heading, file: str, strays: bool) -> Heading:
        if bound != "/" and os.path.islink(file):
            real = os.path.realpath(file)
            strays |= not within(real, bound) or os.path.basename(real).lower() != "skill.md"
        why = "a link leads out of the workspace or to another file, so only you can choose it"
        return (
            heading._replace(implicit=False, warnings=(*heading.warnings, why))
            if strays
            else heading
        )

    pending = [(root, 0, False)]
    for _ in range(_MAX_FOLDERS):
        if not pending:
            return
        folder, depth, strays = pending.pop()
        try:
            if stat.S_ISLNK((status := os.lstat(folder)).st_mode) or not depth:
                status, strays = os.stat(folder), not Path(folder).resolve().is_relative_to(bound)
        except OSError:
            continue
        if not stat.S_ISDIR(status.st_mode) or (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        if (row := kept.get(folder)) and row[1] == _marks(status, f"{folder}/{row[0]}"):
            fresh[folder] = row
            heading, is_plain = Heading(folder, *row[2:]), not (strays or row[1][-1])
            yield heading if is_plain else headed(heading, f"{folder}/{row[0]}", strays)
            continue
        try:
            with explained():
                if file := manifest_in(Path(folder)):
                    yield headed(_read(file, status, fresh), str(file), strays)
                elif depth < _MAX_DEPTH:
                    names = sorted(set(os.listdir(folder)) - {".git", "node_modules"}, reverse=True)
                    pending += [(f"{folder}/{name}", depth + 1, strays) for name in names]
        except FumehoodError as error:
            yield Heading(folder, os.path.basename(folder).lower(), error=str(error))
    yield Heading(root, os.path.basename(root), error=f"{root}: more than {_MAX_FOLDERS:,} entries")


def _read(file: Path, status: os.stat_result, fresh: dict[str, Any]) -> Heading:
    marks, now = _marks(status, str(file)), time.time_ns()
    m = read_manifest(file, file.parent.name)
    if marks and max(marks[:2]) < now - _TICK_NS:
        row = [file.name, marks, m.name, m.description, list(m.warnings), m.implicit]
        fresh[str(file.parent)] = row
    return Heading(str(file.parent), m.name, m.description, m.warnings, m.implicit)


def _marks(folder: os.stat_result, file: str) -> list[int]:
    try:
        if is_link := stat.S_ISLNK((status := os.lstat(file)).st_mode):
            status = os.stat(file)
    except OSError:
        return []
    return [folder.st_ctime_ns, status.st_ctime_ns, status.st_ino, status.st_size, is_link]
