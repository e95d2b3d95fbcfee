"""Changes as the lines of a unified diff, made a few files at a time as they are asked for.

Each line comes with its role, so that what a file holds is never mistaken for a heading.
The text is raw: whoever shows it makes it safe.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator

from ..change import Change, Entry, Kind, is_file, is_folder
from ..files import Flush
from .objects import ObjectStore

MAX_TEXT_BYTES = 8 << 20
_BATCH_FILES, _BATCH_BYTES = 500, 2 << 20
_ROLES = {"+": "added", "-": "removed", "@": "hunk", "\\": "note"}

Read = Callable[[str, Entry, str], bytes | None]
"""Gives the content of a path on the side `before` or `after`, if that is still to be had."""
_Lines = list[tuple[str, str]]


def diff_lines(
    changes: Iterable[Change], unkept: Collection[str], read: Read, store: ObjectStore
) -> Iterator[tuple[str, str]]:
    """Each change starts with two lines of the role `file`."""
    first_names: dict[str, str] = {}
    for batch in _batches(changes):
        contents = [_content(change, change.path in unkept, read, store) for change in batch]
        hunks = iter(store.diffs([pair for pair in contents if isinstance(pair, tuple)]))
        for change, content in zip(batch, contents, strict=True):
            path, before, after, _ = change
            yield "file", f"--- a/{path}" if before else "--- /dev/null"
            yield "file", f"+++ b/{path}" if after else "+++ /dev/null"
            yield from (("note", f"\\ {note}") for note in _notes(change))
            if after and after.hard_link and first_names.setdefault(after.hard_link, path) != path:
                yield "note", f"\\ A hard link to {first_names[after.hard_link]}"
            if path in unkept:
                yield "note", "\\ What it was before is not kept"
            if isinstance(content, tuple):
                yield from ((_ROLES.get(line[:1], "context"), line) for line in _lines(next(hunks)))
            else:
                yield from content


def _batches(changes: Iterable[Change]) -> Iterator[list[Change]]:
    batch, size = list[Change](), 0
    for change in changes:
        batch.append(change)
        size += sum(entry.size for entry in (change.before, change.after) if entry)
        if len(batch) == _BATCH_FILES or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _notes(change: Change) -> Iterator[str]:
    _, before, after, in_place = change
    if not before or not after or _describe(before) != _describe(after):
        yield f"{_describe(before)} -> {_describe(after)}"
    if before and after and in_place and before.mtime_ns != after.mtime_ns:
        yield f"modified {_time(before)} -> {_time(after)}"
    if after and after.xattrs is not None:
        old, new = dict(before.xattrs or ()) if before else {}, dict(after.xattrs)
        yield from (f"attribute {name} is removed" for name in old if name not in new)
        yield from (f"attribute {n} = {value}" for n, value in new.items() if old.get(n) != value)


def _time(entry: Entry) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime((entry.mtime_ns or 0) // 10**9))
    except (OverflowError, OSError):
        return f"at {entry.mtime_ns} ns"


def _describe(entry: Entry | None) -> str:
    if entry is None:
        return "nothing"
    if entry.kind is Kind.LINK:
        return f"link to {entry.content}"
    return f"{'folder' if is_folder(entry) else entry.kind} of mode {entry.mode:03o}"


def _content(
    change: Change, is_unkept: bool, read: Read, store: ObjectStore
) -> _Lines | tuple[str, str]:
    """Its lines or, for an edit, the two blobs to compare."""
    old = change.before if is_file(change.before) and not is_unkept else None
    new = change.after if is_file(change.after) else None
    sides = [(entry, side) for entry, side in ((old, "before"), (new, "after")) if entry]
    if not sides or change.keeps_content:
        return []
    sizes = f"{old.size if old else 0:,} -> {new.size if new else 0:,} bytes"
    if any(entry.size > MAX_TEXT_BYTES for entry, _ in sides):
        return [("note", f"\\ Too large to show: {sizes}")]
    found = (read(change.path, entry, side) for entry, side in sides)
    contents = [data for data in found if data is not None]
    if len(contents) < len(sides):
        return [("note", f"\\ Not shown, since it has changed again and no copy was kept: {sizes}")]
    data = contents[-1]
    if is_binary(data):
        return [("note", f"\\ Binary content, not shown: {sizes}")]
    if old and new:
        with Flush() as flush:
            pairs = zip((old, new), contents, strict=True)
            first, second = (entry.content or store.put_bytes(text, flush) for entry, text in pairs)
        return first, second
    if not (lines := _lines(data)):
        return []
    hunk = f"@@ -0,0 +1,{len(lines)} @@" if new else f"@@ -1,{len(lines)} +0,0 @@"
    role, sign = ("added", "+") if new else ("removed", "-")
    end = [] if data.endswith(b"\n") else [("note", "\\ No newline at end of file")]
    return [("hunk", hunk), *((role, sign + line) for line in lines), *end]


def is_binary(data: bytes) -> bool:
    # A script still runs with a NUL byte in it, so one alone does not make it unreadable.
    head = data[:8000]
    return b"\0" in head and sum(byte < 9 or byte > 126 for byte in head) * 5 > len(head)


def _lines(data: bytes) -> list[str]:
    return data.decode(errors="surrogateescape").removesuffix("\n").split("\n") if data else []
