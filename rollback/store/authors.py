"""Which files hold text that no person has reviewed, and who wrote it.

Guarantees: a call's files are recorded before they land, and count for as long as its checkpoint
is not undone, also once that has been forgotten. A file stops counting only if a call removed it or
replaced it unread, until a call puts it back; if it is again what it was before; or if a person
clears it.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..change import SMALL_FILE, Change, Kind, Workspace, ancestors_of
from ..files import open_file
from ..syscalls import folder_identity

_IS_REPLACED = "EXISTS (SELECT 1 FROM authors WHERE call = replaced_by AND is_applied)"
_CALLS = """
    SELECT call, workspace, git_dir, identity, authors, is_applied FROM authors
    WHERE authors IN (SELECT value FROM json_each(?))
    AND (is_applied OR call NOT IN (SELECT id FROM checkpoints))
"""
_FILES = f"""
    SELECT rowid, path, size, mtime_ns, blob, old_size, old_blob, is_searched, {_IS_REPLACED}
    FROM authored WHERE call = ?
"""
_IN_WORKSPACE = f"""
    SELECT rowid, path, size, mtime_ns, blob FROM authored WHERE call IN (
        SELECT call FROM authors WHERE is_applied AND (workspace = ? OR identity = nullif(?, ''))
    ) AND {_IS_REPLACED} = ?
"""


class AuthoredFile(NamedTuple):
    """One call's version of one file. Each author is a text that only the caller interprets."""

    path: str
    """Absolute."""
    call: str
    authors: tuple[str, ...]
    mark: tuple[int, int]
    """The size and modification time that it was written with. A rename keeps both."""
    row: int


class AuthorLog:
    """Queries on the tables `authors` and `authored`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def files(self, root: str, known: Collection[str] = ()) -> list[AuthoredFile]:
        """Those of the workspaces at, above or below a folder with an author besides `known`."""
        lists = self._db.execute("SELECT DISTINCT authors FROM authors").fetchall()
        others = [text for (text,) in lists if not set(json.loads(text)) <= set(known)]
        calls = self._db.execute(_CALLS, (json.dumps(others),)).fetchall() if others else []
        places = [root, *filter(None, ancestors_of(root))] if calls else []
        moved_to = {folder_identity(place): place for place in places} | {"": ""}
        found = []
        for call, workspace, git_dir, identity, text, is_applied in calls:
            top = moved_to.get(identity) or os.fsdecode(workspace)
            if top in places or top.startswith(f"{root}/"):
                authors = tuple(json.loads(text))
                place = Workspace(top, os.fsdecode(git_dir) or None)
                for path, mark, row in (self._of if is_applied else self._landed)(call, place):
                    found.append(AuthoredFile(path, call, authors, mark, row))
        return found

    def _landed(
        self, call: str, workspace: Workspace
    ) -> Iterator[tuple[str, tuple[int, int], int]]:
        """A running call can read a file before the apply that brings it has been committed."""
        for row, name, size, mtime_ns, *_ in self._db.execute(_FILES, (call,)).fetchall():
            with contextlib.suppress(OSError):
                status = os.lstat(path := workspace.locate(os.fsdecode(name)))
                if (status.st_size, status.st_mtime_ns) == (size, mtime_ns):
                    yield path, (size, mtime_ns), row

    def _of(self, call: str, workspace: Workspace) -> Iterator[tuple[str, tuple[int, int], int]]:
        missing: dict[tuple[int, int], int] = {}
        for row, name, *facts in self._db.execute(_FILES, (call,)).fetchall():
            size, mtime_ns, blob, old_size, old_blob, is_searched, is_replaced = facts
            path, mark = workspace.locate(os.fsdecode(name)), (size, mtime_ns)
            # The user may have committed it since.
            copy = f"{workspace.root}/.git/objects/{blob[:2]}/{blob[2:]}"
            if blob and os.access(copy, os.F_OK):
                yield copy, mark, row
            if is_replaced:
                continue
            try:
                status = os.lstat(path)
                is_intact = (status.st_size, status.st_mtime_ns) == mark
                if is_intact or status.st_size != old_size or _blob_id(path) != old_blob:
                    yield path, mark, row
            except OSError:
                missing |= {} if is_searched else {mark: row}
        if missing:
            yield from self._search(workspace.root, missing)

    def _search(
        self, root: str, missing: dict[tuple[int, int], int]
    ) -> Iterator[tuple[str, tuple[int, int], int]]:
        """For files that the user has moved. Each is searched for once."""
        moved = [(path, mark, missing[mark]) for path, mark in _marks(root) if mark in missing]
        with self._transaction():
            query = "UPDATE authored SET is_searched = 1 WHERE rowid = ?"
            self._db.executemany(query, [(row,) for row in missing.values()])
            query = """
                INSERT INTO authored (call, path, size, mtime_ns)
                SELECT call, ?, size, mtime_ns FROM authored WHERE rowid = ? RETURNING rowid
            """
            for number, (path, mark, row) in enumerate(moved):
                name = os.fsencode(path.removeprefix(f"{root}/"))
                moved[number] = path, mark, self._db.execute(query, (name, row)).fetchall()[0][0]
        yield from moved

    def record(
        self,
        call: str,
        workspace: Workspace,
        changes: Sequence[Change],
        authors: Collection[str],
        *,
        is_reviewed: bool,
    ) -> None:
        """Before the changes land. `authors` include those of every file that the call has read."""
        unread = self.files(workspace.root, authors)
        written = list(filter(_holds_text, changes))
        marks = {(c.after.size, c.after.mtime_ns) for c in written if c.after}
        replaced = self._removed(workspace, changes, marks)
        if unread:
            # A file that was renamed or linked keeps its authors, although it was not read.
            authors = {*authors, *(a for f in unread if f.mark in marks for a in f.authors)}
            paths = {workspace.locate(c.path) for c in changes if not c.keeps_content}
            replaced += [file.row for file in unread if file.path in paths]
        if not is_reviewed:
            self._put_back(workspace, written)
        if is_reviewed or not written:
            authors = ()
        if not authors and not replaced:
            return
        where = (workspace.root, workspace.git_dir or "")
        facts = (*map(os.fsencode, where), folder_identity(workspace.root))
        with self._transaction():
            query = "INSERT OR REPLACE INTO authors VALUES (?, ?, ?, ?, ?, 0, 1)"
            self._db.execute(query, (call, *facts, json.dumps(sorted(authors))))
            self._list(call, written if authors else ())
            query = "UPDATE authored SET replaced_by = ? WHERE rowid = ?"
            self._db.executemany(query, [(call, row) for row in replaced])

    def _rows(self, workspace: Workspace, *, are_replaced: bool) -> sqlite3.Cursor:
        place = os.fsencode(workspace.root), folder_identity(workspace.root)
        return self._db.execute(_IN_WORKSPACE, (*place, are_replaced))

    def _removed(
        self, workspace: Workspace, changes: Sequence[Change], marks: Collection[object]
    ) -> list[int]:
        """The rows of the files that a call deletes, whether or not it read them."""
        gone = {os.fsencode(change.path) for change in changes if not change.after}
        rows = self._rows(workspace, are_replaced=False) if gone else ()
        return [row for row, path, *mark, _ in rows if path in gone and tuple(mark) not in marks]

    def _put_back(self, workspace: Workspace, written: Sequence[Change]) -> None:
        """A file that returns as it was counts again, as after `git switch` away and back."""
        if rows := self._rows(workspace, are_replaced=True).fetchall():
            new = {(os.fsencode(p), a.size, a.content) for p, _, a, _ in written if a}
            back = [(row,) for row, path, size, _, blob in rows if (path, size, blob) in new]
            with self._transaction():
                self._db.executemany("UPDATE authored SET replaced_by = NULL WHERE rowid = ?", back)

    def _list(self, call: str, written: Iterable[Change]) -> None:
        rows = []
        for path, before, after, _ in written:
            assert after
            old = (before.size, before.content) if before else (0, "")
            rows.append((call, os.fsencode(path), after.size, after.mtime_ns, after.content, *old))
        self._db.execute("DELETE FROM authored WHERE call = ?", (call,))
        self._db.executemany("INSERT INTO authored VALUES (?, ?, ?, ?, ?, ?, ?, 0, NULL)", rows)

    def unlisted(self) -> list[str]:
        """The calls from before version 3 whose files have yet to be listed."""
        return [row[0] for row in self._db.execute("SELECT call FROM authors WHERE NOT is_listed")]

    def list_older(self, call: str, changes: Sequence[Change]) -> None:
        with self._transaction():
            self._list(call, filter(_holds_text, changes))
            self._db.execute("UPDATE authors SET is_listed = 1 WHERE call = ?", (call,))

    def clear(self, files: Iterable[AuthoredFile]) -> None:
        with self._transaction():
            self._db.executemany("DELETE FROM authored WHERE rowid = ?", [(f.row,) for f in files])

    def sweep(self) -> None:
        """Drop what can never count again. The caller holds the lock on everything."""
        final = "SELECT call FROM authors WHERE call NOT IN (SELECT id FROM checkpoints)"
        self._db.executescript(f"""
            DELETE FROM authored
            WHERE call IN ({final} AND NOT is_applied) OR replaced_by IN ({final} AND is_applied);
            DELETE FROM authors WHERE call IN ({final}) AND call NOT IN (SELECT call FROM authored);
        """)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield


def _holds_text(change: Change) -> bool:
    """Git's index is opened by every git command, and has only names."""
    is_index = "/.git/" in f"/{change.path}" and change.path.endswith("/index")
    is_file = change.after is not None and change.after.kind is Kind.FILE and change.after.size > 0
    return is_file and not change.keeps_content and not is_index


def _blob_id(path: str) -> str | None:
    with open_file(path) as file:
        content = file.read(SMALL_FILE)
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest() if content else ""


def _marks(root: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for folder, _, names, fd in os.fwalk(root):
        for name in names:
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.lstat(name, dir_fd=fd)).st_mode):
                    yield f"{folder}/{name}", (status.st_size, status.st_mtime_ns)
