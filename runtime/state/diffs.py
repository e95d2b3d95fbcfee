"""The diff of a stage as a person wants to read it."""

from collections.abc import Collection, Iterator

from fumehood.policy import always_asked
from fumehood.rollback import Change, ChangeSet, History, folders_above, is_folder

Line = tuple[str, str]
"""A role (`file`, `hunk`, `added`, `removed`, `context` or `note`), and raw text."""


def lines_of(text: str) -> list[str]:
    """As a shell sees them. `splitlines` would show the rest of a command as a line of its own."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def stage_lines(history: History, stage: ChangeSet, first: Collection[str] = ()) -> Iterator[Line]:
    """Delicate paths come first, so that a long diff cannot bury them."""
    changes = stage.manifest.changes
    holders = folders_above(change.path for change in changes)

    def is_git_data(change: Change) -> bool:
        in_git = "/.git/" in f"/{change.path}"
        return in_git and change.path not in first and not always_asked(change.path)

    def goes_without_saying(change: Change) -> bool:
        entry = change.after or change.before
        comes_or_goes = not change.before or not change.after
        usual = (
            entry is not None and is_folder(entry) and not entry.mode & 0o002 and not entry.xattrs
        )
        loses_a_name = change.is_time_only and change.is_unaltered
        return loses_a_name or (comes_or_goes and usual and change.path in holders)

    told = [change for change in changes if not goes_without_saying(change)]
    shown = sorted((c for c in told if not is_git_data(c)), key=lambda c: c.path not in first)
    yield from history.diff(stage, shown)
    for change in filter(is_git_data, told):
        if "/objects/" not in change.path:
            yield "note", f"\\ git's data: {change.verb} {change.path}"
    if objects := sum(is_git_data(c) and "/objects/" in c.path for c in told):
        yield "note", f"\\ git's data: {objects:,} in .git/objects"
