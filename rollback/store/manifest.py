"""Changes as versioned JSON: what a checkpoint or a journal holds beside file contents.

Git trees drop full modes, times and empty folders, so these are kept here.
"""

import io
import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

from fumehood.frozen import frozen

from ..change import Change, Entry, Kind, Workspace, in_order, is_folder, parent_of
from ..errors import RollbackError

VERSION = 2
_BATCH = 5000
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_KINDS = {str(kind): kind for kind in Kind}


@frozen
class Manifest:
    """A list of changes, with the workspace and the moment that they were made for."""

    workspace: Workspace
    changes: tuple[Change, ...]
    """In order: each folder comes directly before what it holds."""
    unkept: frozenset[str] = frozenset()
    """Paths whose earlier state is not in the store, so that they cannot be undone."""
    identity: str = ""
    """Of the workspace's folder, where its file system gives one."""
    since_ns: int = 0
    """The changes were made for the workspace of this moment."""
    folder_times: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The old and new time of each folder in which the call made or removed a name."""

    def count_files(self) -> int:
        entries = (change.after or change.before for change in self.changes)
        return sum(entry.kind is not Kind.FOLDER for entry in entries if entry)

    def encode(self) -> bytes:
        document = {
            "version": VERSION,
            "workspace": [self.workspace.root, self.workspace.git_dir],
            "unkept": sorted(self.unkept),
            "identity": self.identity,
            "since_ns": self.since_ns,
            "folder_times": self.folder_times,
        }
        # In batches, since the encoder needs several times the memory of its result.
        text = io.BytesIO()
        text.write(_encode(document)[:-1].encode() + b',"changes":[')
        for start in range(0, len(self.changes), _BATCH):
            rows = _encode(self.changes[start : start + _BATCH])[1:-1]
            text.write(f"{',' if start else ''}{rows}".encode())
        text.write(b"]}")
        return text.getvalue()

    @classmethod
    def decode(cls, document: dict[str, Any]) -> "Manifest":
        if document["version"] > VERSION:
            raise RollbackError("a newer fumehood wrote this checkpoint; upgrade to read it")
        rows = document["changes"]
        convert = _change if document["version"] == VERSION else _first_format_change
        for number, row in enumerate(rows):  # In place, so that both forms are not held at once.
            rows[number] = convert(*row)
        return cls(
            Workspace(*document["workspace"]),
            tuple(rows),
            frozenset(document["unkept"]),
            document.get("identity", ""),
            document.get("since_ns", 0),
            {path: tuple(times) for path, times in document.get("folder_times", {}).items()},
        )


def _change(path: str, before: list[Any] | None, after: list[Any] | None, in_place: bool) -> Change:
    return Change(path, _entry(before), _entry(after), in_place)


def _first_format_change(path: str, *sides: list[Any] | None) -> Change:
    before, after = (_entry(side and [*side, None]) for side in sides)
    return Change(path, before, after, is_folder(before) and is_folder(after))


def _entry(row: list[Any] | None) -> Entry | None:
    if row is None:
        return None
    row[0], row[5] = _KINDS[row[0]], row[5] and tuple(row[5])
    row[6] = None if row[6] is None else tuple(map(tuple, row[6]))
    return Entry(*row)


class Move(NamedTuple):
    """Changes that one rename applies: a new or removed folder moves as a whole."""

    number: int
    """The place of its first change in the manifest."""
    anchor: str
    """The nearest folder above it that stays where it is."""
    changes: Sequence[Change]
    """Of one path, and then of those below it."""

    @property
    def top(self) -> Change:
        return self.changes[0]

    @property
    def old(self) -> list[tuple[str, Entry]]:
        return [(change.path, change.before) for change in self.changes if change.before]

    @property
    def new(self) -> list[tuple[str, Entry]]:
        return [(change.path, change.after) for change in self.changes if change.after]


def moves_of(changes: Sequence[Change]) -> list[Move]:
    """`changes` are in order. Those that are made in place need no move."""
    moves, number = [], 0
    while number < len(changes):
        change, end = changes[number], number + 1
        if not change.in_place:
            if is_folder(change.before) or is_folder(change.after):
                end = bisect_left(changes, in_order(change) + "\1", end, key=in_order)
            moves.append(Move(number, parent_of(change.path), changes[number:end]))
        number = end
    return moves


def one_by_one(moves: Sequence[Move]) -> Iterator[Move]:
    """As the journals of format 1 have them."""
    for move in moves:
        for number, change in enumerate(move.changes, move.number):
            yield Move(number, move.anchor, [change])
