"""What an agent knows of the files that it has read or written.

A file is remembered as checksums of its pairs of adjacent lines, so whitespace and order count, and
none of its text is stored. Each call's record has what that call taught the agent.
"""

import contextlib
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from fumehood.rollback import Change, ChangeSet, History, RollbackError, Workspace, is_file
from fumehood.rollback.tree import Tree
from fumehood.runtime.agent.messages import RESULT_BYTES
from fumehood.runtime.gate import AnyRequest, Request
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Outcome, Result

from .store import ConversationStore

MAX_BYTES = 1 << 20  # No model writes back a larger file.
_MAX_WORDS = 32  # Of a command, that are tried as the names of files.
Pairs = Counter[int]


def _pairs(content: bytes) -> Pairs:
    lines = (b"\0", *content.splitlines(keepends=True), b"\0")
    return Counter(zlib.crc32(first + second) for first, second in pairwise(lines))


def key_of(path: str) -> str:
    """A file's name need not be UTF-8, but a key in SQLite's JSON must."""
    return os.fsencode(path).hex()


class KnownFiles:
    """Follows one tool call: the files that it shows to the agent, and those that it changes."""

    def __init__(
        self, store: ConversationStore, actor: str, root: str, request: AnyRequest
    ) -> None:
        self._store, self._actor, self._request = store, actor, request
        self._named = _contents(root, _named_in(request))
        self._changed: dict[str, Pairs] = {}
        self.rewritten: set[str] = set()
        """The changed files whose new content the agent spelled out."""

    def _known(self) -> dict[str, str]:
        query = """
            SELECT key, value FROM calls, json_each(result, '$.known')
            WHERE actor = ? AND instr(result, '"known"') ORDER BY calls.rowid
        """
        return dict(self._store.rows(query, self._actor))

    def stale(self, history: History, changes: ChangeSet) -> set[str]:
        """The rewritten files in which the call reverts an edit that the agent has not seen."""
        known, found, root = self._known(), set(), changes.manifest.workspace.root
        for change in changes.manifest.changes:
            path = change.path
            if not (path in self._named or key_of(path) in known or self._request.tool == "write"):
                continue
            if change.keeps_content and self._request.tool == "write":
                self._changed |= {p: _pairs(text) for p, text in _contents(root, [path]).items()}
            if change.keeps_content or not (sides := _sides(history, changes, change)):
                continue
            before, after = map(_pairs, sides)
            seen = _decoded(known[key_of(path)]) if key_of(path) in known else None
            added, removed = after - before, before - after
            if change.after and self._spells_out(sides[1]):
                self.rewritten.add(path)
                self._changed[path] = after
                if seen and (removed & (before - seen) or added & (seen - before)):
                    found.add(path)
            elif seen:
                self._changed[path] = (seen - removed) + added
        return found

    def _spells_out(self, content: bytes) -> bool:
        """Also of a shell command that has most of it, in order. Quoting may hide the rest."""
        if self._request.tool != "shell":
            return self._request.tool == "write"
        rest = os.fsencode(self._request.text)
        if len(content) > 2 * len(rest):
            return False
        balance = 0
        for line in filter(None, map(bytes.strip, content.splitlines())):
            _, found, later = rest.partition(line)
            balance, rest = (balance + len(line), later) if found else (balance - len(line), rest)
        return balance > 0

    def facts(self, result: Result) -> dict[str, object]:
        """For the call's record: the files as they are now `known`, and those `read` whole."""
        learnt = dict(self._changed) if result.outcome is Outcome.APPLIED else {}
        output, whole = clipped(result.stdout, RESULT_BYTES), []
        named = {} if result.denials else self._named
        known = self._known() if named else {}
        for path, content in named.items():
            if path in self._changed:
                continue
            pairs = _pairs(content)
            if content in output and (content or self._request.tool == "read"):
                learnt[path] = pairs
                whole.append(key_of(path))
            elif set(content.splitlines()).isdisjoint(output.splitlines()):
                continue
            elif seen := known.get(key_of(path)):
                learnt[path] = _decoded(seen) | (pairs & _pairs(output))
            else:  # Later edits are told from this version.
                learnt[path] = pairs
        encoded = {key_of(path): json.dumps([*pairs.elements()]) for path, pairs in learnt.items()}
        return {"known": encoded, "read": whole} if encoded else {}


def _decoded(text: str) -> Pairs:
    return Counter(json.loads(text))


def _named_in(request: AnyRequest) -> list[str]:
    if request.tool == "read":
        return [request.text.removeprefix("read ")]
    if request.tool != "shell":
        return []
    line, folder = request.text, ""
    if isinstance(request, Request):
        line, folder = replace(request, cwd=None, env={}).text, request.cwd or ""
    words = re.findall(r"""'([^']+)'|"([^"]+)"|([^\s;&|<>()]+)""", line[:2000])
    return [os.path.join(folder, "".join(word)) for word in words[:_MAX_WORDS]]


def _contents(root: str, names: Iterable[str]) -> dict[str, bytes]:
    """Of those that lie in the workspace. One that is missing is empty."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError, ValueError, RollbackError), Tree(Workspace(root)) as tree:
            real = os.path.realpath(os.path.join(root, name))
            if (path := real.removeprefix(f"{root}/")) == real:
                continue
            if not os.path.exists(real):
                found[path] = b""
            elif os.path.isfile(real) and os.path.getsize(real) <= MAX_BYTES:
                with tree.open(path) as file:
                    found[path] = file.read(MAX_BYTES)
    return found


def _sides(history: History, changes: ChangeSet, change: Change) -> list[bytes]:
    """The content before and after, or nothing unless both are small files or missing."""
    sides = {"before": change.before, "after": change.after}
    if any(entry and (not is_file(entry) or entry.size > MAX_BYTES) for entry in sides.values()):
        return []
    try:
        return [
            b"".join(history.content(changes, change.path, entry, side)) if entry else b""
            for side, entry in sides.items()
        ]
    except FileNotFoundError:  # It has changed again, which is a conflict anyway.
        return []
