"""The records that calls leave: questions, grants, checkpoints and the audit log."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fumehood import rollback
from fumehood.approvals import Answer, Grant, Question
from fumehood.approvals.diff import Diff
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.held import land_later, refused
from fumehood.runtime.gate.applying.undo import Checkpoint, Reversal, checkpoint_of, reverse
from fumehood.runtime.gate.approval.answerer import Answerer
from fumehood.runtime.gate.approval.service import ApprovalService, Ask
from fumehood.runtime.gate.authorship import authored_files, subjects_of
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.cleanup import KEEP_DAYS, clean
from fumehood.runtime.result import Denial, Outcome, Result
from fumehood.runtime.state.audit import AuditLog, well_formed
from fumehood.runtime.state.outline import stage_outline
from fumehood.runtime.state.state import OnState, PathLike

from .audit_filter import AuditFilter, Moment


@frozen
class Recoverable:
    """Changes of a stopped call, or that an answer left out. `Records.recover` applies them."""

    id: str
    time: float
    chain: tuple[str, ...]
    command: str
    files: int


@frozen
class UnreviewedFile:
    """A file whose readers are influenced by `subjects`. `id` is its path in the workspace."""

    id: str
    subjects: tuple[str, ...]
    calls: tuple[str, ...]


class Records(OnState):
    """The checkpoints of `workspace`, and every workspace's questions, grants and audit log."""

    def __init__(self, workspace: PathLike = ".", *, home: PathLike | None = None) -> None:
        super().__init__(home, workspace)
        self._root = self._state.workspace
        self._approvals, self._history = ApprovalService(self._state), self._state.history

    @explained()
    def questions(self) -> list[Question]:
        """The waiting questions, oldest first."""
        return self._approvals.waiting()

    @explained()
    def question(self, question_id: str) -> Question:
        return self._approvals.find(question_id)

    @explained()
    def question_diff(self, question_id: str) -> Diff:
        return self._approvals.lines(self._approvals.find(question_id))

    @explained()
    def allow(
        self,
        question_id: str,
        *,
        always: bool = False,
        on_behalf_of: str = "",
        only: Sequence[str] | None = None,
        without: Sequence[str] = (),
    ) -> Result:
        """Held changes are checked again, so the outcome may also be `held` or `refused`.

        `only` and `without` pick files and folders. The rest becomes recoverable.
        """
        answer = Answer(True, always, on_behalf_of=on_behalf_of, only=only, without=without)
        return self._approvals.answer(question_id, answer)

    @explained()
    def deny(self, question_id: str, *, why: str = "", on_behalf_of: str = "") -> Result:
        answer = Answer(False, why=why, on_behalf_of=on_behalf_of)
        return self._approvals.answer(question_id, answer)

    @explained()
    def ask(self, question_id: str, ask: Ask) -> Result:
        """Put a waiting question to a person, and act on their answer."""
        question = self._approvals.find(question_id)
        return self._approvals.outcome_of(self._approvals.put_to(ask, question, 0))

    @explained()
    def grants(self) -> list[Grant]:
        return self._state.queue.grants()

    @explained()
    def forget(self, grant_id: str) -> Grant:
        found = [g for g in self.grants() if grant_id and g.id.startswith(grant_id.lower())]
        if len(found) != 1:
            which = "more than one grant" if found else "no grant"
            raise FumehoodError(f"{which} has the id {grant_id!r}", fix="fumehood grants list")
        who = Answerer.here().facts()
        self._state.audit.append("forget", grant=found[0].id, scope=str(found[0].scope), **who)
        self._state.queue.forget(found[0].id)
        return found[0]

    @explained()
    def log(self) -> list[Checkpoint]:
        """Newest first."""
        return [checkpoint_of(checkpoint) for checkpoint in self._history.log(self._root)]

    @explained()
    def diff(self, checkpoint_id: str | None = None) -> Diff:
        """What a checkpoint changed; by default the newest."""
        if checkpoint_id is not None:
            checkpoints = [self._history.find(self._root, checkpoint_id)]
        elif not (checkpoints := self._history.log(self._root)):
            raise FumehoodError(f"there is no checkpoint of {self._root} yet")
        changes = self._history.load(checkpoints[0].stage, checkpoints[0].id, self._root)
        outline = partial(stage_outline, self._history, self._state.git_index, changes)
        return Diff(outline, guard=explained)

    @explained()
    def undo(self, checkpoint_id: str | None = None) -> Reversal:
        """Undo a checkpoint; by default the one that was applied last."""
        return reverse(self._state, self._root, "undo", checkpoint_id)

    @explained()
    def redo(self, checkpoint_id: str | None = None) -> Reversal:
        """Redo a checkpoint; by default the one that was undone last."""
        return reverse(self._state, self._root, "redo", checkpoint_id)

    @explained()
    def unreviewed(self) -> list[UnreviewedFile]:
        """The files of the workspace that influence whoever reads them, by path."""
        by_path: dict[str, list[rollback.AuthoredFile]] = {}
        for file in authored_files(self._state, self._root, below=[self._root]):
            by_path.setdefault(os.path.relpath(file.path, self._root), []).append(file)
        return [
            UnreviewedFile(
                path,
                tuple(dict.fromkeys(subject.name for subject in subjects_of(files))),
                tuple(dict.fromkeys(file.call for file in files)),
            )
            for path, files in sorted(by_path.items())
        ]

    @explained()
    def mark_reviewed(self, *paths: PathLike) -> int:
        """End the influence of these files and folders of the workspace. Returns how many files."""
        tops = [os.path.realpath(os.path.join(self._root, path)) for path in paths]
        files = authored_files(self._state, self._root, below=tops)
        cleared = sorted({os.path.relpath(file.path, self._root) for file in files})
        if files:
            self._state.audit.append("reviewed", workspace=self._root, paths=cleared)
            self._history.authors.clear(files)
        return len(cleared)

    @explained()
    def evicted(self) -> int:
        """How many checkpoints were forgotten in the last 30 days to keep within the cap."""
        return self._history.evicted(self._root)

    @explained()
    def recoverable(self) -> list[Recoverable]:
        """Newest first."""
        return [
            Recoverable(r.id, r.time, tuple(r.about["chain"]), r.about["command"], r.files)
            for r in self._history.recoverable(self._root)
        ]

    @explained()
    def recover(self, call_id: str | None = None) -> Result:
        """Judge recoverable changes, by default the last, and apply, hold or refuse them."""
        state, history = self._state, self._history
        with history.lock(self._root):
            kept = self._find_recoverable(call_id)
            call = Call.restored(kept.id, self._root, kept.about, state)
            changes = history.load(kept.stage, kept.id, self._root)
            about = {"call": call.id, "chain": call.chain.names, "workspace": self._root}
            state.audit.append("recover", **about, command=call.command)
            if denials := [Denial(*fields) for fields in kept.about.get("denials", ())]:
                result = refused(denials, changes.manifest.changes, ran=True)
            else:
                result = land_later(state, call, changes, kept.about["conflicts"], None)
            if result.question:
                held = self._approvals.find(result.question).context["stage"]
                history.forget_recoverable(kept, spared=held)
            elif result.denials or result.outcome is Outcome.APPLIED:
                history.forget_recoverable(kept)
                history.release(kept.id)
        paths = result.to_json()["changes"]
        facts = about | call.facts()
        state.audit.append("settled", **facts, outcome=result.outcome, changes=paths)
        return replace(result, id=call.id, command=call.command)

    def _find_recoverable(self, start: str | None) -> rollback.Recoverable:
        calls = self._history.recoverable(self._root)
        found = calls[:1] if start is None else [r for r in calls if r.id.startswith(start.lower())]
        if start is None and not found:
            raise FumehoodError(f"nothing to recover in {self._root}")
        if len(found) != 1 or start == "":
            which = "more than one stopped call" if found else "no stopped call"
            message = f"{which} of {self._root} has the id {start!r}"
            raise FumehoodError(message, fix="fumehood recover --list")
        return found[0]

    @explained()
    def gc(self, *, keep_days: float = KEEP_DAYS) -> tuple[int, int]:
        """Delete older records in every workspace. Returns checkpoints deleted and bytes freed."""
        if not 0 <= keep_days < 1e6:
            raise FumehoodError("the days to keep must be a number, 0 or more")
        used = self._history.disk_use()
        forgotten = clean(self._state, keep_days, thorough=True) or 0
        return forgotten, max(used - self._history.disk_use(), 0)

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
            matching = AuditFilter(subject, verdict, since, until, call)
            yield from matching(self._state.audit.entries())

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
        matching = AuditFilter(subject, None, since, until, None)
        with well_formed():
            return export(matching(self._state.audit.verified()), endpoint)
