"""Finding the skills that the registry did not install: in the state's or an agent's folders.

Each SKILL.md's fields are cached until the file or its folder changes. So a warm search reads no
SKILL.md, and is never stale.
"""

import contextlib
import hashlib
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

from .cache import read_cache, write_cache
from .fields.restrictions import SIDECAR
from .manifest import manifest_in, read_manifest

_AGENT_FOLDERS = (".agents/skills", ".claude/skills", ".codex/skills", ".hermes/skills")
WORKSPACE_ROOTS = len(_AGENT_FOLDERS)
"""How many of the search roots, the last ones, are in the workspace."""
_MAX_DEPTH = 4
_MAX_FOLDERS = 20_000
_TICK_NS = 20_000_000  # A file can change twice within one tick of the file system's clock.
_KEY_LENGTH = 5  # Of a skill with no folder for a sidecar.

Seen = set[tuple[int, int]]


@frozen
class SkillEntry:
    """A skill as `list_skills` shows it, without loading it."""

    name: str
    description: str
    path: Path
    installed: bool
    warnings: tuple[str, ...] = ()
    error: str | None = None
    shadowed_by: Path | None = None
    source: str | None = None
    """This, `commit` and `digest` are set only for a skill that the registry installed."""
    commit: str | None = None
    digest: str | None = None
    implicit: bool = True
    """The model may choose it."""
    plugin: str | None = None


class Summary(NamedTuple):
    """A skill's front matter. Cheaper than a `SkillEntry`, since there may be thousands."""

    path: str
    name: str
    description: str = ""
    warnings: tuple[str, ...] = ()
    implicit: bool = False
    error: str | None = None

    def entry(self, installed: bool) -> SkillEntry:
        facts = (self.name, self.description, Path(self.path), installed, tuple(self.warnings))
        return SkillEntry(*facts, self.error, implicit=self.implicit)


def learned_folder(workspace: str, state: Path) -> Path:
    """Where learned skills go. They belong to this workspace, and do not count as installed."""
    return state / "learned" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def search_roots(workspace: str, state: Path) -> list[Path]:
    user_roots = [Path(user_home(), name) for name in (*_AGENT_FOLDERS, ".openclaw/skills")]
    user_roots.append(learned_folder(workspace, state))
    return [state / "skills", *user_roots, *(Path(workspace, name) for name in _AGENT_FOLDERS)]


def discover_skills(workspace: str, state: Path) -> list[SkillEntry]:
    return [summary.entry(installed) for summary, installed in discover_summaries(workspace, state)]


def discover_summaries(workspace: str, state: Path) -> Iterator[tuple[Summary, bool]]:
    """Each skill's summary, with whether it counts as installed."""
    seen: Seen = set()
    for number, root in enumerate(every := search_roots(workspace, state)):
        if not os.path.isdir(root):
            continue
        name = f"skills-{hashlib.sha256(bytes(root)).hexdigest()[:24]}"
        cached = read_cache(state, name, lambda document: dict(document["skills"])) or {}
        fresh: dict[str, Any] = {}
        boundary = workspace if number >= len(every) - WORKSPACE_ROOTS else "/"
        summaries = list(_walk(str(root), seen, cached, fresh, boundary))
        if fresh != cached:
            write_cache(state, name, {"skills": fresh})
        yield from ((summary, number == 0) for summary in summaries)


def skills_below(root: Path) -> list[SkillEntry]:
    return [summary.entry(False) for summary in _walk(str(root), set(), {}, {}, "/")]


def _walk(
    root: str, seen: Seen, cached: dict[str, Any], fresh: dict[str, Any], boundary: str
) -> Iterator[Summary]:
    """Find the skills below `root`, reusing the rows of `cached` and filling `fresh`.

    The model may not choose a skill that a symlink brings in from outside `boundary`: a workspace
    could otherwise have any of the user's files read to the model.
    """

    def restricted(summary: Summary, file: str, escapes: bool) -> Summary:
        if boundary != "/" and os.path.islink(file):
            real = os.path.realpath(file)
            escapes |= not within(real, boundary) or os.path.basename(real).lower() != "skill.md"
        if not escapes:
            return summary
        why = "a link leads out of the workspace or to another file, so only you can choose it"
        return summary._replace(implicit=False, warnings=(*summary.warnings, why))

    pending = [(root, 0, False)]
    for _ in range(_MAX_FOLDERS):
        if not pending:
            return
        folder, depth, escapes = pending.pop()
        try:
            if stat.S_ISLNK((status := os.lstat(folder)).st_mode) or not depth:
                status = os.stat(folder)
                escapes = not Path(folder).resolve().is_relative_to(boundary)
        except OSError:
            continue
        if not stat.S_ISDIR(status.st_mode) or (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        row = cached.get(folder)
        if row and row[1] == _stat_key(status, f"{folder}/{row[0]}", len(row[1]) > _KEY_LENGTH):
            fresh[folder] = row
            summary, is_plain = Summary(folder, *row[2:]), not (escapes or row[1][-1])
            yield summary if is_plain else restricted(summary, f"{folder}/{row[0]}", escapes)
            continue
        try:
            with explained():
                if file := manifest_in(Path(folder)):
                    yield restricted(_read(file, status, fresh), str(file), escapes)
                elif depth < _MAX_DEPTH:
                    names = sorted(set(os.listdir(folder)) - {".git", "node_modules"}, reverse=True)
                    pending += [(f"{folder}/{name}", depth + 1, escapes) for name in names]
        except FumehoodError as error:
            yield Summary(folder, os.path.basename(folder).lower(), error=str(error))
    yield Summary(root, os.path.basename(root), error=f"{root}: more than {_MAX_FOLDERS:,} entries")


def _read(file: Path, status: os.stat_result, fresh: dict[str, Any]) -> Summary:
    has_sidecar = os.path.lexists((file.parent / SIDECAR).parent)
    key, now = _stat_key(status, str(file), has_sidecar), time.time_ns()
    m = read_manifest(file, file.parent.name)
    if key and max(key[:-3]) < now - _TICK_NS:
        row = [file.name, key, m.name, m.description, list(m.warnings), m.implicit]
        fresh[str(file.parent)] = row
    return Summary(str(file.parent), m.name, m.description, m.warnings, m.implicit)


def _stat_key(folder: os.stat_result, file: str, has_sidecar: bool) -> list[int]:
    """Change times, then the file's inode and size, and whether it is a symlink."""
    sidecar = [0] if has_sidecar else []
    if has_sidecar:
        with contextlib.suppress(OSError):
            sidecar = [os.stat(f"{os.path.dirname(file)}/{SIDECAR}").st_ctime_ns]
    try:
        if is_link := stat.S_ISLNK((status := os.lstat(file)).st_mode):
            status = os.stat(file)
    except OSError:
        return []
    return [
        *sidecar,
        folder.st_ctime_ns,
        status.st_ctime_ns,
        status.st_ino,
        status.st_size,
        is_link,
    ]
