"""The differences between two versions of a skill."""

import filecmp
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from fumehood.git_process import start_git
from fumehood.runtime.result import ChangedPath
from fumehood.runtime.skills.content import list_files
from fumehood.runtime.state.diffs import Line

MAX_TEXT_BYTES = 2 << 20
_ROLES = {"+": "added", "-": "removed", "@": "hunk", "\\": "note"}
_DIFF = ("diff", "--no-index", "--text", "--no-ext-diff", "--no-textconv", "--no-color", "--")
_NO_SETTINGS = {"GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def changes_between(old: Path, new: Path) -> tuple[ChangedPath, ...]:
    paths = {path for top in (old, new) if top.is_dir() for path, *_ in list_files(top)}
    changes = []
    for path in sorted(paths):
        was, now = _described(old, path), _described(new, path)
        is_link = (now or was).startswith("link")
        if was != now or not (is_link or filecmp.cmp(old / path, new / path, shallow=False)):
            verb = "modify" if was and now else "create" if now else "delete"
            changes.append(ChangedPath(path, verb, "link" if is_link else "file"))
    return tuple(changes)


def _described(top: Path, path: str) -> str:
    file = top / path
    if os.path.realpath(file.parent) != str(file.parent) or not os.path.lexists(file):
        return ""
    mode = file.lstat().st_mode
    if stat.S_ISLNK(mode):
        return f"link to {os.readlink(file)}"
    if not stat.S_ISREG(mode):
        return ""
    return "executable file" if mode & stat.S_IXUSR else "file"


def diff_lines(old: Path, new: Path, changes: tuple[ChangedPath, ...], git: str) -> Iterator[Line]:
    """A unified diff. The text is untrusted and unescaped: the caller must escape it."""
    for path in (change.path for change in changes):
        was, now = _described(old, path), _described(new, path)
        yield "file", f"--- a/{path}" if was else "--- /dev/null"
        yield "file", f"+++ b/{path}" if now else "+++ /dev/null"
        if was != now:
            yield "note", f"\\ {was or 'nothing'} -> {now or 'nothing'}"
        sides = [
            top / path if kind in ("file", "executable file") else Path(os.devnull)
            for top, kind in ((old, was), (new, now))
        ]
        before, after = (side.stat().st_size for side in sides)
        if max(before, after) > MAX_TEXT_BYTES or any(map(_is_binary, sides)):
            yield "note", f"\\ Binary or too large, not shown: {before:,} -> {after:,} bytes"
        elif before or after:
            with start_git([git, *_DIFF, *sides], Path("/"), _NO_SETTINGS) as process:
                output, _ = process.communicate()
            _, mark, hunks = output.decode(errors="surrogateescape").partition("\n@@")
            for line in (mark + hunks).split("\n")[1:-1]:
                yield _ROLES.get(line[:1], "context"), line


def _is_binary(file: Path) -> bool:
    """A few NUL bytes do not make it binary, since a script still runs with them."""
    with file.open("rb") as opened:
        head = opened.read(8000)
    return b"\0" in head and sum(byte < 9 or byte > 126 for byte in head) * 5 > len(head)
