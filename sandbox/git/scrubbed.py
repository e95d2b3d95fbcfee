"""The files of git folders that hold a credential, and what a call is shown in their place.

Guarantees: every file of a git folder is searched, but for objects, refs, indexes and copies of
committed content; one that is too large to search is shown empty; and a call's edit is applied
with the hidden text back in place, or refused.
"""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache

from fumehood.frozen import frozen
from fumehood.real_path import real_path
from fumehood.rollback.change import Change, Entry, Kind, Workspace, entry_of, is_file

from ..spec import Report, within
from ..view.snapshot import TreeSnapshot, join
from .credentials import (
    Line,
    config_lines,
    named_files,
    paired,
    restored,
    scrubbed_text,
    without_logins,
)
from .layout import outermost_git_folders, path_in, read_file, write_file

_MAX_CONFIG, _MAX_LOG = 4 << 20, 64 << 20
_FILES_KEPT = 20_000
_CONTENT = frozenset({"objects", "refs", "rr-cache", "rebase-apply", "lost-found"})
_LFS_CONTENT = frozenset({"objects", "tmp", "incomplete", "bad"})
_UNSEARCHED = r"index|sharedindex\..*|packed-refs|shallow|.*\.sample|patch|message(-\w+)?"
_WRITTEN_BY_GIT = (
    r"(\w+_)?HEAD|\w+MSG|(BISECT|MERGE|NOTES)_\w+|description|exclude|sparse-checkout|tables\.list"
    r"|(git-rebase-)?todo.*|done|locked|onto_name"
)


class Form(Enum):
    """How a file is searched."""

    CONFIG = auto()
    LOG = auto()
    """A reflog, `FETCH_HEAD` or a message. git rewrites, moves and removes these as it works."""
    REFTABLE = auto()
    TEXT = auto()
    SECRET = auto()
    """A config names it as a key or a store of cookies. It is shown empty."""


_REMOVABLE = (Form.LOG, Form.REFTABLE)


@frozen
class ScrubbedFile:
    """A file that holds a credential."""

    form: Form
    real: bytes | None
    """None if a call may not change it."""
    shown: bytes
    mode: int
    mtime_ns: int


@frozen
class _Searched:
    scrubbed: ScrubbedFile | None
    names: Sequence[tuple[str, bytes]] = ()


class Scrubber:
    """Finds the files to scrub. It reads one again only once it has changed."""

    def __init__(self) -> None:
        self._searched = lru_cache(_FILES_KEPT)(lambda path, form, _stamp: _search(path, form))

    def find(
        self, snapshot: TreeSnapshot, shows: Callable[[str], bool], also: Iterable[str] = ()
    ) -> dict[str, ScrubbedFile]:
        """By absolute path. `also` has further folders to take for git folders."""
        found = {}
        for folder in (*outermost_git_folders(snapshot), *also):
            git_folder = join(snapshot.root, folder).rstrip("/")
            pending = [(f"{snapshot.root}/{p}", form) for p, form in _files(snapshot, folder)]
            seen = set(pending)
            for path, form in pending:  # What a config names comes later, and so counts.
                searched = self._look_at(path, form)
                if searched.scrubbed:
                    found[path] = searched.scrubbed
                for named in _resolved(searched.names, path, git_folder):
                    if named not in seen and shows(named[0]):
                        seen.add(named)
                        pending.append(named)
        return found

    def _look_at(self, path: str, form: Form) -> _Searched:
        try:
            status = os.lstat(path)
        except OSError:
            return _Searched(None)
        if not stat.S_ISREG(status.st_mode):
            return _Searched(None)
        return self._searched(path, form, (status.st_ino, status.st_ctime_ns, status.st_size))


def _files(snapshot: TreeSnapshot, top: str) -> Iterator[tuple[str, Form]]:
    pending = [top]
    for folder in pending:
        if not (listing := snapshot.folders.get(folder)):
            continue
        parts = folder[len(top) :].split("/")
        in_logs = "logs" in parts and "lfs" not in parts and "config" not in listing.kinds
        is_git_folder = folder == top or "HEAD" in listing.kinds or "config" in listing.kinds
        for name, kind in listing.kinds.items():
            is_content = (
                name in _LFS_CONTENT if parts[-1] == "lfs" else is_git_folder and name in _CONTENT
            )
            if kind == "d" and (in_logs or not is_content):
                pending.append(join(folder, name))
            elif kind == "f" and in_logs:
                yield join(folder, name), Form.LOG
            elif kind in "fl" and not re.fullmatch(_UNSEARCHED, name):
                path = join(folder, name)
                if kind == "l":  # A config may be a symlink into the working tree.
                    path = os.path.relpath(real_path(f"{snapshot.root}/{path}"), snapshot.root)
                if kind == "f" or (_form(name) is Form.CONFIG and snapshot.kind(path) == "f"):
                    yield path, _form(name)


def _form(name: str) -> Form:
    if "config" in name and not name.endswith((".json", ".yaml", ".yml", ".swp")):
        return Form.CONFIG
    if name.endswith(".ref"):
        return Form.REFTABLE
    return Form.LOG if re.fullmatch(_WRITTEN_BY_GIT, name) else Form.TEXT


def _resolved(
    names: Sequence[tuple[str, bytes]], config: str, git_folder: str
) -> Iterator[tuple[str, Form]]:
    """git takes an include from beside its config, and any other path from the working tree."""
    top = os.path.dirname(git_folder) if git_folder.endswith("/.git") else git_folder
    stores = {name for role, name in names if role == "store"}
    for role, name in names:
        if b"\0" in name:
            continue
        start = os.path.dirname(config) if role == "config" else top
        path = real_path(os.path.join(start, os.path.expanduser(os.fsdecode(name))))
        if role != "word":
            yield path, {"config": Form.CONFIG, "store": Form.TEXT, "secret": Form.SECRET}[role]
        elif name not in stores and within(path, git_folder) and not path.endswith("/config"):
            yield path, Form.SECRET


def _limit(form: Form) -> int:
    return _MAX_LOG if form in (Form.LOG, Form.REFTABLE) else _MAX_CONFIG


def _search(path: str, form: Form) -> _Searched:
    real, names = read_file(path, _limit(form) + 1), list[tuple[str, bytes]]()
    is_whole, shown = len(real) <= _limit(form), b""
    if form is Form.TEXT and (not is_whole or b"\0" in real):
        # Another program's database or large log. No byte of it may move.
        real, is_whole = read_file(path, _MAX_LOG), False
        shown = real if without_logins(real) == real else b""
    elif is_whole and form is Form.CONFIG:
        lines = config_lines(real)
        shown = b"".join(line.shown for line in lines)
        names = list(named_files(lines))
    elif is_whole and form is not Form.SECRET:
        shown = _scrubbed(real, form)
    if shown == real or not os.path.exists(path):
        return _Searched(None, names)
    status, may_change = os.lstat(path), is_whole and form is not Form.SECRET
    scrubbed = ScrubbedFile(
        form, real if may_change else None, shown, status.st_mode, status.st_mtime_ns
    )
    return _Searched(scrubbed, names)


def _scrubbed(text: bytes, form: Form) -> bytes:
    if form is Form.REFTABLE:
        from .reftable import scrubbed_table

        return scrubbed_table(text)
    if form is Form.CONFIG:
        return b"".join(line.shown for line in config_lines(text))
    return without_logins(text) if form is Form.LOG else scrubbed_text(text)


def _lines(text: bytes, form: Form) -> list[Line]:
    return config_lines(text) if form is Form.CONFIG else paired(text, _scrubbed(text, form))


def _with_credentials(edited: bytes, form: Form, originals: Iterable[ScrubbedFile]) -> bytes | None:
    """What a call's version of a file stands for. None if a later call could read any of it."""
    if form is Form.REFTABLE:
        return None  # git never edits a table.
    lines = (line for file in originals for line in _lines(file.real or b"", form))
    whole = (b"" if form is Form.CONFIG else b"\n").join(restored(_lines(edited, form), lines))
    is_hidden = _scrubbed(whole, form).split() == _scrubbed(edited, form).split()
    is_searchable = b"\0" not in edited and len(whole) <= _limit(form)
    return whole if is_hidden and is_searchable else None


def check_edits(files: Mapping[str, ScrubbedFile], workspace: Workspace, report: Report) -> None:
    """Turn what a call did to stand-ins from `hidden_changes` into changes of the real files."""
    touched = set(report.hidden_changes)
    by_name = {path_in(workspace, path): file for path, file in files.items()}
    logs = [file for name, file in by_name.items() if "/logs/" in name and file.form is Form.LOG]
    new_logs = [c for c in report.changes if "/logs/" in c.path and ".git/" in c.path]
    for change in (c for c in new_logs if logs and not c.before and is_file(c.after)):
        # `git branch --move` and `--copy` take the reflog along.
        if own := _applied(change.path, Form.LOG, logs, None, report):
            report.changes[report.changes.index(change)] = own
    for name in sorted(touched.intersection(by_name)):
        file, host, place = by_name[name], report.workspace.locate(name), _place(name, report)
        if place and _is_as_shown(place, file):
            touched.remove(name)
            continue
        if not place or file.real is None:
            continue
        before = entry_of(os.lstat(host), host) if os.path.lexists(host) else None
        if os.path.lexists(place):
            applied = _applied(name, file.form, [file], before, report)
        else:
            # Any other may have moved with its folder, and its credential would be left behind.
            applied = Change(name, before, None) if file.form in _REMOVABLE else None
        if applied:
            touched.remove(name)
            report.changes += [applied] if applied.before or applied.after else []
            if read_file(host, len(file.real) + 1) != file.real:
                report.conflicts.add(name)
    report.hidden_changes = sorted(touched)


def _place(name: str, report: Report) -> str | None:
    """Where a path is in the stage. None if the call has put a symlink on the way there."""
    staged = report.staged
    real = Workspace(real_path(staged.root), staged.git_dir and real_path(staged.git_dir))
    place = real.locate(name)
    if real_path(place) != place:
        return None
    if os.path.lexists(place) and stat.S_ISCHR(os.lstat(place).st_mode):
        os.unlink(place)  # An overlay's mark of a removed file.
    return place


def _is_as_shown(place: str, file: ScrubbedFile) -> bool:
    is_alike = os.path.isfile(place) and not (os.lstat(place).st_mode ^ file.mode) & 0o777
    return is_alike and read_file(place, len(file.shown) + 1) == file.shown


def _applied(
    name: str, form: Form, originals: Iterable[ScrubbedFile], before: Entry | None, report: Report
) -> Change | None:
    """Replaces the staged file by a new one, which no sandbox can have open."""
    place = _place(name, report)
    if not place or not stat.S_ISREG((status := os.lstat(place)).st_mode):
        return None
    whole = _with_credentials(read_file(place, _limit(form) + 1), form, originals)
    if whole is None:
        return None
    write_file(place, whole, status.st_mode, status.st_mtime_ns)
    after = Entry(Kind.FILE, status.st_mode & 0o777, "", len(whole), status.st_mtime_ns)
    return Change(name, before, after)
