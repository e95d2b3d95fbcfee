"""The plan of an install or update: each fetched skill, its scan, and its diff."""

import filecmp
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from fumehood.frozen import frozen
from fumehood.git_process import start_git
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import ChangedPath
from fumehood.runtime.skills.content import list_files
from fumehood.runtime.skills.discovery import discover_skills
from fumehood.runtime.skills.installed.database import RegistryDb, Version, required_by
from fumehood.runtime.skills.installed.environments import missing_programs, programs_in
from fumehood.runtime.skills.installed.store import is_intact, stored_skill
from fumehood.runtime.skills.scan import Finding, Scan, scan_folder
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from .fetcher import Fetcher
from .names import check_name, policies_in_force
from .packages.environment import EnvironmentBuilder, Packages
from .scanning import scan_skill

MAX_TEXT_BYTES = 2 << 20
_ROLES = {"+": "added", "-": "removed", "@": "hunk", "\\": "note"}
_DIFF = ("diff", "--no-index", "--text", "--no-ext-diff", "--no-textconv", "--no-color", "--")
_NO_SETTINGS = {"GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def changes_between(old: Path, new: Path) -> tuple[ChangedPath, ...]:
    paths = {path for top in (old, new) if top.is_dir() for path, *_ in list_files(top)}
    changes = []
    for path in sorted(paths):
        was, now = _described(old, path), _described(new, path)
        is_link = (now or was).startswith("link")
        if was != now or not (is_link or filecmp.cmp(old / path, new / path, shallow=False)):
            verb = "modify" if was and now else "create" if now else "delete"
            changes.append(ChangedPath(path, verb, "link" if is_link else "file"))
    return tuple(changes)


def _described(top: Path, path: str) -> str:
    file = top / path
    if os.path.realpath(file.parent) != str(file.parent) or not os.path.lexists(file):
        return ""
    mode = file.lstat().st_mode
    if stat.S_ISLNK(mode):
        return f"link to {os.readlink(file)}"
    if not stat.S_ISREG(mode):
        return ""
    return "executable file" if mode & stat.S_IXUSR else "file"


def diff_lines(old: Path, new: Path, changes: tuple[ChangedPath, ...], git: str) -> Iterator[Line]:
    """A unified diff. The text is untrusted and unescaped: the caller must escape it."""
    for path in (change.path for change in changes):
        was, now = _described(old, path), _described(new, path)
        yield "file", f"--- a/{path}" if was else "--- /dev/null"
        yield "file", f"+++ b/{path}" if now else "+++ /dev/null"
        if was != now:
            yield "note", f"\\ {was or 'nothing'} -> {now or 'nothing'}"
        sides = [
            top / path if kind in ("file", "executable file") else Path(os.devnull)
            for top, kind in ((old, was), (new, now))
        ]
        before, after = (side.stat().st_size for side in sides)
        if max(before, after) > MAX_TEXT_BYTES or any(map(_is_binary, sides)):
            yield "note", f"\\ Binary or too large, not shown: {before:,} -> {after:,} bytes"
        elif before or after:
            with start_git([git, *_DIFF, *sides], Path("/"), _NO_SETTINGS) as process:
                output, _ = process.communicate()
            _, mark, hunks = output.decode(errors="surrogateescape").partition("\n@@")
            for line in (mark + hunks).split("\n")[1:-1]:
                yield _ROLES.get(line[:1], "context"), line


def _is_binary(file: Path) -> bool:
    """A few NUL bytes do not make it binary, since a script still runs with them."""
    with file.open("rb") as opened:
        head = opened.read(8000)
    return b"\0" in head and sum(byte < 9 or byte > 126 for byte in head) * 5 > len(head)


@frozen
class PlanStep:
    """What would happen to one skill."""

    action: Literal["install", "update", "repair", "keep"]
    version: Version
    previous: Version | None
    scan: Scan
    packages: Packages
    notes: tuple[str, ...]
    skill: Skill = field(repr=False, compare=False)
    """The fetched copy, in the scratch folder."""
    changes: tuple[ChangedPath, ...] = ()
    """This and the fields below compare with the previous version, and are empty without one."""
    new_needs: tuple[Finding, ...] = ()
    dropped_needs: tuple[Finding, ...] = ()
    diff: Callable[[], Iterator[Line]] = field(default=lambda: iter(()), repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.version.name


@frozen
class Plan:
    """What `apply` would install. It is fetched already: later changes to a source are ignored."""

    steps: tuple[PlanStep, ...]
    notes: tuple[str, ...]
    """What of the source was left out, and why."""


def make_plan(fetcher: Fetcher, db: RegistryDb, builder: EnvironmentBuilder, state: State) -> Plan:
    found = fetcher.found
    discovered = discover_skills(state.workspace, state.folder) if db.kind == "skill" else []

    def skill_of(version: Version) -> Skill:
        staged = found.get(version.name)
        return staged.skill if staged else stored_skill(version, state.folder)

    steps, policies = [], list(policies_in_force(state))
    for name, fetched in sorted(found.items()):
        required = required_by(fetched.version, fetcher.version_of)
        skill = replace(fetched.skill, requires=tuple(map(skill_of, required)))
        notes = [f"it acts together with {v.name}, from {v.origin.source}" for v in required]
        previous = db.current(name)
        for other in (entry for entry in discovered if entry.name == name and not previous):
            if other.installed:  # Its policy rules would apply to the new skill.
                fix = f"move {other.path} elsewhere first"
                raise FumehoodError(f"a skill called {name} is installed by hand", fix=fix)
            notes.append(f"its name will no longer mean {other.path}")
        notes += [] if previous else check_name(fetched.version, policies, db)
        notes += skill.warnings
        scan = scan_skill(skill)
        packages = builder.packages(skill, scan.findings)
        notes += [*packages.notes, *missing_programs(programs_in(scan.findings), None)]
        step = PlanStep("install", fetched.version, previous, scan, packages, tuple(notes), skill)
        steps.append(_compared(step, previous, state) if previous else step)
    return Plan(tuple(steps), tuple(fetcher.notes))


def _compared(step: PlanStep, previous: Version, state: State) -> PlanStep:
    old, folder = previous.folder(state.folder), step.skill.folder
    was, now = ((v.digest, v.origin.ref, v.origin.path) for v in (previous, step.version))
    if was == now and is_intact(previous, state.folder):
        return replace(step, action="keep")
    changes = changes_between(old, folder)
    before = _needs(scan_folder(old)) if os.path.isdir(old) else {}
    after = _needs(step.scan.findings)
    return replace(
        step,
        action="repair" if was == now else "update",
        changes=changes,
        new_needs=tuple(need for key, need in after.items() if key not in before),
        dropped_needs=tuple(need for key, need in before.items() if key not in after),
        diff=partial(diff_lines, old, folder, changes, state.git),
    )


def _needs(findings: Iterable[Finding]) -> dict[tuple[str, str], Finding]:
    return {(need.kind, need.value): need for need in Scan("", tuple(findings)).needs}
