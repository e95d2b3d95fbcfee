"""The content-addressed store of installed skills.

Guarantees: a folder appears atomically and durably; and none is used whose content no longer
matches its digest.
"""

import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from fumehood.rollback.files import Flush
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.sandbox import Scratch, open_folder

from ..content import digest_of, list_files
from ..skill import Skill, altered_error, load
from .database import RegistryDb, Version, required_by

# The names that `prune` may delete. Anything else in these folders is the user's.
_MANAGED = {
    "store": "([0-9a-f]{64})",
    "environments": "([0-9a-f]{24})",
    "accepted": r"(.+)\.[0-9a-f]{16}\.yaml",
}


def installed_skill(version: Version, db: RegistryDb, state: Path) -> Skill:
    """Load a version, with the skills that it requires and its accepted draft policy."""
    required = tuple(stored_skill(other, state) for other in required_by(version, db.current))
    draft = version.draft(state, (other.digest for other in required))
    accepted = (draft,) if draft.exists() else ()
    return replace(stored_skill(version, state), requires=required, policy_files=accepted)


def stored_skill(version: Version, state: Path) -> Skill:
    try:
        with explained():
            if version.kind == "plugin":
                from ..plugins.layout import load_plugin

                skill = load_plugin(version.folder(state))
            else:
                skill = load(version.folder(state), installed=True)
    except FumehoodError:
        raise altered_error(version.skill_name) from None
    if skill.digest != version.digest:
        raise altered_error(version.skill_name)
    return replace(skill, source=version.origin.source, in_store=True)


def is_intact(version: Version, state: Path) -> bool:
    folder = version.folder(state)
    return folder.is_dir() and digest_of(folder, list_files(folder)) == version.digest


@contextmanager
def locked(state: Path) -> Iterator[None]:
    """Lock the store: from adding a folder until the database refers to it, and while pruning."""
    (state / "store").mkdir(exist_ok=True)
    lock = open_folder(str(state / "store"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def move_in(moves: Sequence[tuple[Path, Path]], state: Path) -> None:
    """Durably move each staged folder to its destination, replacing whatever is there."""
    with Flush() as flush:
        for staged, _ in moves:
            for folder, _, names in os.walk(staged):
                for path in (folder, *(f"{folder}/{name}" for name in names)):
                    _flush(flush, path)
    with Flush() as flush:
        for staged, place in moves:
            place.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(place):
                discard([place], state)
            staged.rename(place)
            for above in place.relative_to(state).parents:
                _flush(flush, state / above)


def _flush(flush: Flush, path: str | Path) -> None:
    if not os.path.islink(path):
        fd = os.open(path, os.O_RDONLY)
        try:
            flush.add(fd)
        finally:
            os.close(fd)


def discard(paths: Sequence[Path], state: Path) -> None:
    """Delete by renaming first, so that a kill leaves no path half deleted."""
    if paths:
        with closing(Scratch(state / "scratch")) as scratch:
            for number, path in enumerate(paths):
                path.rename(scratch.path / str(number))


def prune(db: RegistryDb, state: Path) -> None:
    """Remove what the database does not refer to, such as the leftovers of a killed install."""
    versions = db.every()
    named = {name for v in versions for name in (v.folder(state).parent.name, v.label)}
    named |= {folder for (folder,) in db.rows("SELECT folder FROM environments")}
    there = (
        (path, re.fullmatch(pattern, path.name))
        for top, pattern in _MANAGED.items()
        for path in state.glob(f"{top}/*")
    )
    discard([path for path, ours in there if ours and ours[1] not in named], state)
