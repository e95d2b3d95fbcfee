"""The ids and names that completion offers. Nothing here asks, waits for a lock or makes a file."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator

import click

from fumehood.approvals import Queue
from fumehood.rollback import folders_above
from fumehood.rollback.store.checkpoints import CheckpointLog
from fumehood.runtime.state.state import places

Names = Iterator[tuple[str, str]]
"""Each with a description. Both are untrusted."""
Source = Callable[[click.Context], Names]


@contextlib.contextmanager
def _database(name: str) -> Iterator[sqlite3.Connection]:
    """Even a reader makes a write-ahead log, unless it is told that nobody is writing."""
    file = places(None)[0] / name
    mode = "mode=ro" if os.path.exists(f"{file}-wal") else "mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?{mode}", 0.2, uri=True)) as db:
        yield db


def _rows(name: str, query: str) -> Source:
    def source(_: click.Context) -> Names:
        with _database(name) as db:
            yield from db.execute(query)

    return source


def _workspace(context: click.Context) -> str:
    return os.path.realpath(os.path.expanduser(str(context.meta.get("workspace", "."))))


def questions(_: click.Context) -> Names:
    with _database("approvals.db") as db:
        yield from ((q.id, f"{q.chain[-1]}: {q.command}") for q in Queue(lambda: db).waiting())


def asked_paths(context: click.Context) -> Names:
    """Those that the question on this command line asks about, and their folders."""
    # While an option lacks its value, click leaves the arguments unparsed.
    start = context.params.get("question_id") or context.args[0]
    with _database("approvals.db") as db:
        paths = {item.target for q in Queue(lambda: db).find(start) for item in q.items}
    yield from ((path, "") for path in sorted(paths | folders_above(paths)))


def grants(_: click.Context) -> Names:
    with _database("approvals.db") as db:
        yield from ((g.id, f"{g.chain[-1]} may {g.scope}") for g in Queue(lambda: db).grants())


def checkpoints(*undone: bool) -> Source:
    def source(context: click.Context) -> Names:
        with _database("checkpoints.db") as db:
            found = CheckpointLog(db).newest_first(_workspace(context))
        yield from ((c.id, c.label) for c in found if c.undone in undone)

    return source


def recoverable(context: click.Context) -> Names:
    with _database("checkpoints.db") as db:
        found = CheckpointLog(db).recoverable(_workspace(context))
    yield from ((kept.id, kept.about["command"]) for kept in found)


def skills(context: click.Context) -> Names:
    from fumehood.runtime.skills.catalog import list_skills

    yield from ((s.name, s.description) for s in list_skills(_workspace(context)) if not s.error)


def installed(kind: str) -> Source:
    description = "coalesce(json_extract(facts, '$.description'), '')"
    query = f"SELECT name, {description} FROM versions WHERE current AND kind = '{kind}'"
    return _rows("registry.db", query)


conversations = _rows(
    "conversations.db",
    "SELECT id, coalesce((SELECT text FROM turns WHERE conversation = id ORDER BY turn), '') "
    "FROM conversations ORDER BY updated DESC",
)
runs = _rows(
    "workflows.db",
    "SELECT workflow_uuid, '' FROM workflow_status WHERE name = 'run' ORDER BY created_at DESC",
)
schedules = _rows("workflows.db", "SELECT schedule_name, '' FROM workflow_schedules")
secrets = _rows("secrets.db", "SELECT name, '' FROM secrets ORDER BY name")
