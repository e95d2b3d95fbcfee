"""Seeing that one agent is about to undo another's edit, which it cannot have known of.

Two calls that overlap in time conflict anyway. This is for the agent that read a file, thought
for a minute, and writes all of it back.
"""

import json
import os
from collections.abc import Iterator

from fumehood.rollback import Change, ChangeSet, History, is_folder

from .store import Book

# Those that work, or whose report their parent has not had. What others did has been told.
_UNHEARD = """
    SELECT lineage FROM agents JOIN loops USING (id) WHERE agents.conversation = ?1 AND (
        state IN ('queued', 'running', 'waiting', 'held', 'suspended')
        OR id IN (SELECT sender FROM mail WHERE delivered IS NULL)
    )
"""


def overwrites(book: Book, history: History, actor: str, stage: ChangeSet) -> set[str]:
    mine = {
        change.path: change
        for change in stage.manifest.changes
        if change.before and not is_folder(change.before) and not change.is_time_only
        if ".git" not in change.path.split("/")
    }
    root, found = stage.manifest.workspace.root, set[str]()
    calls = list(_unknown_calls(book, actor, set(mine))) if mine else []
    born, reads = _knowledge(book, actor, root) if calls else (0, {})
    for call in filter(history.has, calls):
        checkpoint = history.find(root, call)
        if checkpoint.undone or checkpoint.time < born:
            continue
        theirs = history.load(checkpoint.stage, call)
        for change in theirs.manifest.changes:
            path = change.path
            if path in mine and path not in found and reads.get(path, 0) < checkpoint.time:
                own, other = _lines(history, stage, mine[path]), _lines(history, theirs, change)
                if own is None or other is None or own[0] & other[1] or own[1] & other[0]:
                    found.add(path)
    return found


def _unknown_calls(book: Book, actor: str, paths: set[str]) -> Iterator[str]:
    if not (unheard := [row[0] for row in book.rows(_UNHEARD, book.id)]):
        return
    own = book.rows("SELECT lineage FROM loops WHERE id = ?", actor)[0][0]
    below = tuple(lineage for lineage in unheard if lineage.startswith(own) and lineage != own)
    query = """
        SELECT calls.id, lineage, result FROM calls JOIN loops ON loops.id = actor
        WHERE calls.conversation = ?1 AND actor != ?2
        AND calls.turn >= (SELECT turn FROM loops WHERE id = ?2)
        AND (result IS NULL OR json_extract(result, '$.changed'))
    """
    for call, lineage, result in book.rows(query, book.id, actor):
        is_told = lineage.startswith(own) and not lineage.startswith(below)
        if not is_told and (result is None or not paths.isdisjoint(json.loads(result)["paths"])):
            yield call


def _knowledge(book: Book, actor: str, root: str) -> tuple[float, dict[str, float]]:
    """When it was spawned, and when it last began to read each file with the tool."""
    rows = book.rows("SELECT label, began FROM calls WHERE actor = ? ORDER BY rowid", actor)
    labels = ((json.loads(label), began) for label, began in rows)
    reads = {
        os.path.relpath(os.path.join(root, label.removeprefix("read ")), root): began
        for label, began in labels
        if label.startswith("read ")
    }
    return _spawned(book, actor), reads


def _spawned(book: Book, actor: str) -> float:
    query = """
        SELECT began FROM loops JOIN calls ON calls.loop = parent AND slot = origin
        WHERE loops.id = ?
    """
    return float(min((row[0] for row in book.rows(query, actor)), default=0))


def _lines(history: History, stage: ChangeSet, change: Change) -> tuple[set[str], set[str]] | None:
    """Those that it adds, and those that it removes. None if that cannot be told."""
    added, removed = set[str](), set[str]()
    for role, text in history.diff(stage, [change]):
        if role == "note" and text.startswith(
            ("\\ Too large", "\\ Binary", "\\ What it was", "\\ Not shown")
        ):
            return None
        if role in ("added", "removed") and any(map(str.isalnum, text)):
            (added if role == "added" else removed).add(text[1:].strip())
    return added - removed, removed - added
