"""Keeping a mere read of a database that the host is using from counting as a change."""

from fumehood.rollback import (
    SIDE_FILES,
    Change,
    Tree,
    database_of,
    files_of,
    is_file,
    was_only_read,
)
from fumehood.runtime.result import listed
from fumehood.sandbox import Report


def drop_database_reads(report: Report) -> tuple[str, ...]:
    """Takes their changes out of the report, and returns a note if that was not certain."""
    suspects = [
        change.path
        for change in report.changes
        if change.path.endswith(SIDE_FILES) or change.path in report.conflicts
    ]
    if not suspects:
        return ()
    changes, unsure = {change.path: change for change in report.changes}, []
    with Tree(report.workspace) as host, Tree(report.staged) as stage:
        for database in sorted({database_of(path, host) or "" for path in suspects} - {""}):
            files = files_of(database)
            own = {path: changes[path] for path in files if path in changes}
            has_moved = not report.conflicts.isdisjoint(files)
            is_in_use = has_moved or any(map(host.has_writer, files))
            if not is_in_use or _is_more_than_a_write(database, own, report):
                continue
            if was_only_read(database, own, host, stage, report.began_ns):
                changes = {path: change for path, change in changes.items() if path not in own}
                unsure += [database] if has_moved else []
    report.changes = list(changes.values())
    if not unsure:
        return ()
    return (f"{listed(unsure)} changed outside the call, which added nothing to it.",)


def _is_more_than_a_write(database: str, own: dict[str, Change], report: Report) -> bool:
    """Whether the call removed the database, renamed a file onto it, or set a mode or attribute."""
    pairs = ((c.before, c.after) for c in own.values() if c.before and c.after)
    if any((old.mode, old.xattrs) != (new.mode, new.xattrs) for old, new in pairs):
        return True
    if database not in own:
        return False
    new = own[database].after
    removed = (
        (c.before.size, c.before.mtime_ns) for c in report.changes if c.before and not c.after
    )
    return not new or not is_file(new) or (new.size, new.mtime_ns) in removed
