"""A stage as the lines of a unified diff, made one file at a time as they are asked for.

Each line comes with its role, so that what a file holds is never mistaken for a heading.
The text is raw: whoever shows it makes it safe.
"""

from collections.abc import Iterator

from .change import Entry, Kind, is_folder
from .manifest import Manifest
from .store import Store

MAX_TEXT_BYTES = 8 << 20
_ROLES = {"+": "added", "-": "removed", "@": "hunk", "\\": "note"}


def diff_lines(manifest: Manifest, store: Store) -> Iterator[tuple[str, str]]:
    for change in manifest.changes:
        before, after = change.before, change.after
        yield "file", f"--- a/{change.path}" if before else "--- /dev/null"
        yield "file", f"+++ b/{change.path}" if after else "+++ /dev/null"
        if not before or not after or _describe(before) != _describe(after):
            yield "note", f"\\ {_describe(before)} -> {_describe(after)}"
        if change.path in manifest.unkept:
            yield "note", "\\ What it was before is not kept"
            before = None
        old, new = (e if e and e.kind is Kind.FILE else None for e in (before, after))
        if (old and old.content) != (new and new.content):
            yield from _content(old, new, store)


def _describe(entry: Entry | None) -> str:
    if entry is None:
        return "nothing"
    if entry.kind is Kind.LINK:
        return f"link to {entry.content}"
    return f"{'folder' if is_folder(entry) else entry.kind} of mode {entry.mode:03o}"


def _content(old: Entry | None, new: Entry | None, store: Store) -> Iterator[tuple[str, str]]:
    sizes = f"{old.size if old else 0:,} -> {new.size if new else 0:,} bytes"
    sides = [entry for entry in (old, new) if entry]
    if any(entry.size > MAX_TEXT_BYTES for entry in sides):
        yield "note", f"\\ Too large to show: {sizes}"
        return
    data = store.read(sides[-1].content)
    if _is_binary(data):
        yield "note", f"\\ Binary content, not shown: {sizes}"
    elif old and new:
        for line in _lines(store.diff(old.content, new.content)):
            yield _ROLES.get(line[:1], "context"), line
    elif lines := _lines(data):
        yield "hunk", f"@@ -0,0 +1,{len(lines)} @@" if new else f"@@ -1,{len(lines)} +0,0 @@"
        sign = "+" if new else "-"
        yield from ((_ROLES[sign], sign + line) for line in lines)
        if not data.endswith(b"\n"):
            yield "note", "\\ No newline at end of file"


def _is_binary(data: bytes) -> bool:
    # A script still runs with a NUL byte in it, so one alone does not make it unreadable.
    head = data[:8000]
    return b"\0" in head and sum(byte < 9 or byte > 126 for byte in head) * 5 > len(head)


def _lines(data: bytes) -> list[str]:
    return data.decode(errors="surrogateescape").removesuffix("\n").split("\n") if data else []
