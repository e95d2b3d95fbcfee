"""Usage statistics of skills, in `usage.db`. It holds names and counts, and no text of any task."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.database import Database
from fumehood.runtime.state.state import PathLike, places

SCHEMA = (
    # Version 1.
    """
    CREATE TABLE uses (
        turn TEXT NOT NULL,        -- one task of the person's
        name TEXT NOT NULL,        -- PLUGIN:NAME, if it is a plugin's
        time REAL NOT NULL,
        explicit INTEGER NOT NULL,
        failed INTEGER NOT NULL DEFAULT 0,
        failed_calls INTEGER NOT NULL DEFAULT 0,
        denials INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (turn, name)
    );
    """,
)
_FAILURES = (Outcome.FAILED, Outcome.INVALID, Outcome.TIMEOUT)


@frozen
class SkillUsage:
    """The usage counts of one skill or plugin."""

    name: str
    plugin: str | None
    explicit: int
    """The turns in which the user chose it; `implicit`, those in which the model did."""
    implicit: int
    failures: int
    """The turns in which it could not be loaded, or did not get to its answer."""
    failed_calls: int
    denials: int
    last_used: float


class UsageRecorder:
    """Records the skills used in one turn. A failure to record never fails the task."""

    def __init__(self, state: Path, turn: str, note: Callable[[str], None]) -> None:
        self._database, self._turn, self._note = Database(state / "usage.db", SCHEMA), turn, note

    def close(self) -> None:
        self._database.close()

    def used(self, name: str, *, explicit: bool) -> None:
        query = "INSERT OR IGNORE INTO uses (time, explicit, turn, name) VALUES (?, ?, ?, ?)"
        self._write(query, time.time(), explicit, self._turn, name)

    def ended(self, name: str, outcome: Outcome, calls: Sequence[Result]) -> None:
        query = """
            UPDATE uses SET failed = max(failed, ?), failed_calls = failed_calls + ?,
                denials = denials + ? WHERE turn = ? AND name = ?
        """
        failed = sum(bool(call.status) or call.outcome in _FAILURES for call in calls)
        # A call that the user rejected is refused, but lists no denial.
        denials = sum(
            len(call.denials) or bool(call.id and call.outcome is Outcome.REFUSED) for call in calls
        )
        self._write(query, outcome in _FAILURES, failed, denials, self._turn, name)

    def _write(self, query: str, *values: object) -> None:
        try:
            self._database().execute(query, values)
        except (sqlite3.Error, OSError, FumehoodError) as error:
            self._note(f"this use of a skill was not counted: {error}")


@explained()
def skill_stats(
    *, by_plugin: bool = False, days: float | None = None, home: PathLike | None = None
) -> list[SkillUsage]:
    """The most used first. By plugin, a turn counts once however many of its skills it used."""
    if days is not None and not days > 0:
        raise FumehoodError("the number of days must be above 0")
    if not (file := places(home)[0] / "usage.db").exists():
        return []
    query = """
        WITH named AS (
            SELECT *, nullif(substr(name, 1, max(instr(name, ':') - 1, 0)), '') AS plugin
            FROM uses WHERE time >= :since
        ), turns AS (
            SELECT CASE WHEN :by_plugin THEN plugin ELSE name END AS whose, plugin,
                max(explicit) AS explicit, max(failed) AS failed, max(time) AS time,
                sum(failed_calls) AS failed_calls, sum(denials) AS denials
            FROM named GROUP BY turn, whose
        )
        SELECT whose, plugin, sum(explicit), sum(NOT explicit), sum(failed), sum(failed_calls),
            sum(denials), max(time)
        FROM turns WHERE whose IS NOT NULL GROUP BY whose ORDER BY count(*) DESC, whose
    """
    values = {"since": time.time() - days * 86400 if days else 0, "by_plugin": by_plugin}
    with closing(Database(file, SCHEMA)) as database:
        return [SkillUsage(*row) for row in database().execute(query, values)]
