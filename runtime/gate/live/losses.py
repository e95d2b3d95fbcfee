"""Counting a running command's deletions, so that a bulk delete is one also if it is slow."""

from collections.abc import Callable, Iterable, Sequence

from fumehood.policy import BULK_DELETE, is_bytecode, is_tool_cache
from fumehood.rollback import Change, is_folder
from fumehood.runtime.result import ChangedPath
from fumehood.sandbox import Report


class Losses:
    """Those of files that it had not made or renamed, and that git does not ignore."""

    def __init__(self, ignored: Callable[[list[str]], set[str]]) -> None:
        self._ignored = ignored
        self._made, self._lost, self._unchecked = set[str](), set[str](), set[str]()

    def add(self, landed: Sequence[Change]) -> None:
        new = {c.path: (c.after.size, c.after.mtime_ns) for c in landed if c.after and not c.before}
        renamed = set(new.values())
        self._made |= new.keys() - self._lost - self._unchecked
        for path, before, after, _ in landed:
            if after:
                self._lost.discard(path)
                self._unchecked.discard(path)
            elif path in self._made:
                self._made.remove(path)
            elif before and not is_folder(before) and (before.size, before.mtime_ns) not in renamed:
                is_no_loss = "/.git/" in f"/{path}" or is_bytecode(path) or is_tool_cache(path)
                self._unchecked |= set() if is_no_loss else {path}

    def note_yes(self, changes: Iterable[ChangedPath]) -> None:
        if any(change.change == "delete" for change in changes):
            self._lost, self._unchecked = set(), set()

    def count(self, report: Report) -> int:
        """Asking git takes a process, so it is 0 until the report could pass the limit."""
        more = sum(change.after is None for change in report.changes)
        if self._unchecked and len(self._lost) + len(self._unchecked) + more > BULK_DELETE:
            self._lost |= self._unchecked - self._ignored(sorted(self._unchecked))
            self._unchecked = set()
        return len(self._lost)
