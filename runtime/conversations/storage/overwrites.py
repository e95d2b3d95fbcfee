"""Detecting that an agent is about to overwrite an edit that it cannot have seen.

Calls that overlap in time conflict anyway. This covers an agent that reads a file, thinks for a
minute, and writes all of it back.
"""

import json
import os
from collections.abc import Collection, Iterator

from fumehood.rollback import Change, ChangeSet, History, is_folder

from .known_files import key_of
from .store import ConversationStore

# Subagents that are unfinished, or whose report has not reached their parent.
_UNREPORTED = """
    SELECT lineage FROM agents JOIN loops USING (id) WHERE agents.conversation = ?1 AND (
        state IN ('queued', 'running', 'waiting', 'held', 'suspended')
        OR id IN (SELECT sender FROM mail WHERE delivered IS NULL)
    )
"""
_Lines = tuple[set[str], set[str]]
_NO_DIFF = ("\\ Too large", "\\ Binary", "\\ What it was", "\\ Not shown")


def overwrites(
    store: ConversationStore,
    history: History,
    actor: str,
    changes: ChangeSet,
    rewritten: Collection[str],
) -> set[str]:
    """The paths in which `changes` revert another agent's checkpoint."""
    mine = {
        change.path: change
        for change in changes.manifest.changes
        if change.before and not is_folder(change.before) and not change.is_time_only
        if ".git" not in change.path.split("/")
    }
    root, found = changes.manifest.workspace.root, set[str]()
    calls = list(_unknown_calls(store, actor, set(mine))) if mine else []
    born, reads = _knowledge(store, actor, root, rewritten) if calls else (0, {})
    for call in filter(history.has, calls):
        checkpoint = history.find(root, call)
        if checkpoint.undone or checkpoint.time < born:
            continue
        theirs = history.load(checkpoint.stage, call)
        for change in theirs.manifest.changes:
            path = change.path
            if path in mine and path not in found and reads.get(path, 0) < checkpoint.time:
                own, other = _lines(history, changes, mine[path]), _lines(history, theirs, change)
                if own is None or other is None or _reverts(own, other):
                    found.add(path)
    return found


def _unknown_calls(store: ConversationStore, actor: str, paths: set[str]) -> Iterator[str]:
    if not (unreported := [row[0] for row in store.rows(_UNREPORTED, store.id)]):
        return
    own = store.rows("SELECT lineage FROM loops WHERE id = ?", actor)[0][0]
    below = tuple(lineage for lineage in unreported if lineage.startswith(own) and lineage != own)
    query = """
        SELECT calls.id, lineage, result FROM calls JOIN loops ON loops.id = actor
        WHERE calls.conversation = ?1 AND actor != ?2
        AND calls.turn >= (SELECT turn FROM loops WHERE id = ?2)
        AND (result IS NULL OR json_extract(result, '$.changed'))
    """
    for call, lineage, result in store.rows(query, store.id, actor):
        is_reported = lineage.startswith(own) and not lineage.startswith(below)
        if not is_reported and (result is None or paths.intersection(json.loads(result)["paths"])):
            yield call


def _knowledge(
    store: ConversationStore, actor: str, root: str, rewritten: Collection[str]
) -> tuple[float, dict[str, float]]:
    """When it was spawned, and when it last began to read each file: all of a `rewritten` one."""
    query = "SELECT label, began, json_extract(result, '$.read') FROM calls WHERE actor = ?"
    reads = {}
    for text, began, whole in store.rows(f"{query} ORDER BY rowid", actor):
        if (label := json.loads(text)).startswith("read "):
            path = os.path.relpath(os.path.join(root, label.removeprefix("read ")), root)
            if path not in rewritten:
                reads[path] = began
        reads |= {path: began for path in rewritten if key_of(path) in json.loads(whole or "[]")}
    query = """
        SELECT began FROM loops JOIN calls ON calls.loop = parent AND slot = origin
        WHERE loops.id = ?
    """
    return float(min((row[0] for row in store.rows(query, actor)), default=0)), reads


def _reverts(own: _Lines, other: _Lines) -> bool:
    """It brings back a line exactly as it was, or drops a new one. Re-indenting drops none."""
    mine, theirs = ([{line.strip() for line in side} for side in pair] for pair in (own, other))
    added, removed = mine[0] - mine[1], mine[1] - mine[0]
    return bool(
        own[0] & other[1] or added & (theirs[1] - theirs[0]) or removed & (theirs[0] - theirs[1])
    )


def _lines(history: History, changes: ChangeSet, change: Change) -> _Lines | None:
    """The lines that a change adds and removes. None if there is no text diff."""
    added, removed = set[str](), set[str]()
    for role, text in history.diff(changes, [change]):
        if role == "note" and text.startswith(_NO_DIFF):
            return None
        if role in ("added", "removed") and any(map(str.isalnum, text)):
            (added if role == "added" else removed).add(text[1:])
    return added - removed, removed - added
