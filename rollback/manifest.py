"""Changes as versioned JSON: what a checkpoint or a journal holds beside file contents.

Git trees drop full modes and empty folders, so these are kept here.
"""

import json
from typing import Any

from fumehood.frozen import frozen

from .change import Change, Entry, Kind, Workspace
from .errors import RollbackError

VERSION = 1


@frozen
class Manifest:
    workspace: Workspace
    changes: tuple[Change, ...]
    unkept: frozenset[str] = frozenset()
    """Paths whose earlier state is not in the store, so that they cannot be undone."""

    def encode(self, **more: object) -> bytes:
        document = {
            "version": VERSION,
            "workspace": [self.workspace.root, self.workspace.git_dir],
            "changes": [[c.path, _plain(c.before), _plain(c.after)] for c in self.changes],
            "unkept": sorted(self.unkept),
        }
        return json.dumps(document | more).encode()

    @classmethod
    def decode(cls, document: dict[str, Any]) -> "Manifest":
        if document["version"] != VERSION:
            raise RollbackError("a newer fumehood wrote this checkpoint; upgrade to read it")
        changes = (Change(p, _entry(b), _entry(a)) for p, b, a in document["changes"])
        return cls(Workspace(*document["workspace"]), tuple(changes), frozenset(document["unkept"]))


def _plain(e: Entry | None) -> list[object] | None:
    return [e.kind, e.mode, e.content, e.size, e.mtime_ns, e.owner] if e else None


def _entry(plain: list[Any] | None) -> Entry | None:
    if plain is None:
        return None
    kind, mode, content, size, mtime_ns, owner = plain
    return Entry(Kind(kind), mode, content, size, mtime_ns, owner and tuple(owner))
