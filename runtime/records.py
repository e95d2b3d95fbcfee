"""For programs: what calls leave behind, which is questions, grants, checkpoints and the audit."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fumehood import rollback, sandbox
from fumehood.approvals import Answer, Grant, Question
from fumehood.frozen import frozen

from .audit import AuditLog, well_formed
from .audit_selection import Moment, Selection
from .desk import Ask, Desk
from .diffs import Line, stage_lines
from .errors import FumehoodError, explained
from .result import ChangedPath, Outcome, Result, changed_paths
from .state import OnState, PathLike, State

KEEP_DAYS = 30


@frozen
class Checkpoint:
    id: str
    """The id of the call that made it."""
    time: float
    chain: tuple[str, ...]
    command: str
    files: int
    undone: bool


@frozen
class Reversal:
    """What an undo or a redo did."""

    checkpoint: Checkpoint
    changes: tuple[ChangedPath, ...]
    merged: tuple[str, ...]
    """Files in which later edits were kept."""
    unrestored: tuple[str, ...]
    """Paths whose earlier state was too large or odd to keep."""


def _checkpoint(c: rollback.Checkpoint) -> Checkpoint:
    return Checkpoint(c.id, c.time, c.chain, c.label, c.files, c.undone)


def reverse(state: State, root: str, event: str, checkpoint_id: str | None) -> Reversal:
    """`event` is `undo` or `redo`."""
    with state.history.lock(root):
        # A held stage may rest on git objects that this checkpoint added.
        held = any(q.workspace == root for q in Desk(state).waiting())
        done = state.history.reverse(
            root, checkpoint_id, undone=event == "redo", spare_git_objects=held
        )
    paths = [change.path for change in done.changes]
    state.audit.append(event, call=done.checkpoint.id, workspace=root, paths=paths)
    return Reversal(
        _checkpoint(done.checkpoint), changed_paths(done.changes), done.merged, done.unrestored
    )


class Records(OnState):
    """Checkpoints are those of `workspace`; all else is shared by every workspace."""

    def __init__(self, workspace: PathLike = ".", *, home: PathLike | None = None) -> None:
        super().__init__(home, workspace)
        self._root = self._state.workspace
        self._desk, self._history = Desk(self._state), self._state.history

    @explained()
    def questions(self) -> list[Question]:
        """Those that are waiting, oldest first."""
        return self._desk.waiting()

    @explained()
    def question(self, question_id: str) -> Question:
        return self._desk.find(question_id)

    def question_diff(self, question_id: str) -> Iterator[Line]:
        with explained():
            yield from self._desk.lines(self._desk.find(question_id))

    @explained()
    def allow(self, question_id: str, *, always: bool = False, on_behalf_of: str = "") -> Result:
        """Held changes are checked again, so the outcome may also be `held` or `refused`."""
        return self._desk.answer(question_id, Answer(True, always, on_behalf_of=on_behalf_of))

    @explained()
    def deny(self, question_id: str, *, why: str = "", on_behalf_of: str = "") -> Result:
        return self._desk.answer(question_id, Answer(False, why=why, on_behalf_of=on_behalf_of))

    @explained()
    def ask(self, question_id: str, ask: Ask) -> Result:
        """Put a waiting question to a person, and act on their answer."""
        return self._desk.outcome_of(self._desk.put_to(ask, self._desk.find(question_id), 0))

    @explained()
    def grants(self) -> list[Grant]:
        return self._state.queue.grants()

    @explained()
    def forget(self, grant_id: str) -> Grant:
        found = [g for g in self.grants() if grant_id and g.id.startswith(grant_id.lower())]
        if len(found) != 1:
            which = "more than one grant" if found else "no grant"
            raise FumehoodError(f"{which} has the id {grant_id!r}", fix="fumehood grants list")
        self._state.audit.append("forget", grant=found[0].id, scope=str(found[0].scope))
        self._state.queue.forget(found[0].id)
        return found[0]

    @explained()
    def log(self) -> list[Checkpoint]:
        """Newest first."""
        return [_checkpoint(checkpoint) for checkpoint in self._history.log(self._root)]

    def diff(self, checkpoint_id: str | None = None) -> Iterator[Line]:
        """What a checkpoint changed; by default the newest."""
        with explained():
            if checkpoint_id is not None:
                checkpoints = [self._history.find(self._root, checkpoint_id)]
            elif not (checkpoints := self._history.log(self._root)):
                raise FumehoodError(f"there is no checkpoint of {self._root} yet")
            yield from stage_lines(self._history, checkpoints[0].stage)

    @explained()
    def undo(self, checkpoint_id: str | None = None) -> Reversal:
        """By default, of the checkpoint that landed last."""
        return reverse(self._state, self._root, "undo", checkpoint_id)

    @explained()
    def redo(self, checkpoint_id: str | None = None) -> Reversal:
        """By default, of the checkpoint that was undone last."""
        return reverse(self._state, self._root, "redo", checkpoint_id)

    @explained()
    def gc(self, *, keep_days: float = KEEP_DAYS) -> tuple[int, int]:
        """Forget what is older, in every workspace. Returns checkpoints gone and bytes freed."""
        if not 0 <= keep_days < 1e6:
            raise FumehoodError("the days to keep must be a number, 0 or more")
        age, folder = keep_days * 86400, self._state.folder
        with self._history.lock(self._root):
            held = [q.context["stage"] for q in self._desk.waiting() if q.holds_stage]
            freed = self._history.gc(self._root, held, age)
        self._state.queue.forget_closed()
        for unused in (folder / "scratch", folder / "mirrors"):
            sandbox.sweep(unused, "")
        for index in folder.glob("cache/index-*"):
            index.unlink(missing_ok=True)
        for home in folder.glob("homes/*"):
            if (
                home.stat().st_mtime < time.time() - age
                and (lock := sandbox.try_lock(home)) is not None
            ):
                sandbox.remove(home)
                os.close(lock)
        return freed

    def audit(
        self,
        *,
        subject: str | None = None,
        verdict: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        call: str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The entries that pass every filter, oldest first."""
        with explained(), well_formed():
            yield from Selection.of(subject, verdict, since, until, call)(
                self._state.audit.entries()
            )

    @explained()
    def verify_audit(
        self, *, head: str | None = None, file: PathLike | None = None
    ) -> tuple[int, str]:
        """The number of entries and the last hash. Raises at the first entry that is wrong.

        `head` is a last hash from an earlier time; `file` is a copy of some log to check instead.
        """
        if file is not None and not os.path.exists(file):
            raise FumehoodError(f"there is no audit log at {file}")
        return (self._state.audit if file is None else AuditLog(Path(file))).verify(head)

    @explained()
    def export_audit(
        self,
        endpoint: str | None = None,
        *,
        subject: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> int:
        """Send the entries to an OpenTelemetry collector. Returns the number of spans."""
        try:
            from .audit_spans import export
        except ImportError:
            fix = "install fumehood with its extra: `pip install 'fumehood[otel]'`"
            raise FumehoodError("OpenTelemetry is not installed", Outcome.FAILED, fix) from None
        selection = Selection.of(subject, None, since, until, None)
        with well_formed():
            return export(selection(self._state.audit.verified()), endpoint)
