"""Keeping a mere read of a database that the host is using from counting as a change."""

from fumehood.rollback import SIDE_FILES, Tree, database_of, files_of, is_file, was_only_read
from fumehood.sandbox import Report

from .result import listed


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
            is_removed = database in own and not is_file(own[database].after)
            has_moved = not report.conflicts.isdisjoint(files)
            is_in_use = has_moved or any(map(host.has_writer, files))
            if is_removed or not is_in_use:
                continue
            if was_only_read(database, own, host, stage, report.began_ns):
                changes = {path: change for path, change in changes.items() if path not in own}
                unsure += [database] if has_moved else []
    report.changes = list(changes.values())
    if not unsure:
        return ()
    return (f"{listed(unsure)} changed outside the call, which only read it; it is left as it is.",)
