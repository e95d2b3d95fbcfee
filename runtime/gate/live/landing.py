"""The gate's fifth to seventh steps, for each batch of a running command's writes.

Guarantees: each part of a batch is a call of its own to the checkpoints, the queue and the audit
log; it lands only by `settle`, under every chain that could have instructed the command by the time
the batch was copied; and it replaces no edit of the host's without a yes.
"""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fumehood.approvals import new_id
from fumehood.policy import Chain, ReadAccess
from fumehood.rollback import Change, RollbackError, folders_above, is_folder
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report

from ..applying.held import refused
from ..applying.settle import judge_report, keep_for_recovery, settle
from ..approval.service import ApprovalService
from ..authorship import authored_files, subjects_of
from ..call import Call
from ..confining.service_registry import Instructors
from ..judging.database_reads import drop_database_reads
from ..judging.judge import Verdicts
from ..reporting.audit_entries import log_intent, log_outcome
from .losses import Losses
from .pacing import Pacing
from .parts import Parts, report_on, split
from .questions import Questions
from .tally import Tally

if TYPE_CHECKING:
    from fumehood.sandbox.live.mirrors import LiveMirrors
    from fumehood.sandbox.live.writes import Batch


class Landing:
    """For one command. One thread at a time may use it."""

    def __init__(
        self,
        state: State,
        call_for: Callable[[Report], Call],
        read_access: ReadAccess,
        instructors: Instructors,
        tally: Tally,
        before_landing: Callable[[str], None],
        after_part: Callable[[Result], None],
    ) -> None:
        """`call_for` gives the command's own call, with what is known of it by now."""
        self._state, self._call_for, self._read_access = state, call_for, read_access
        self._instructors, self._tally, self._before_landing = instructors, tally, before_landing
        self._after_part, self._may_use_own_id = after_part, False
        self.questions, self.pacing = Questions(ApprovalService(state)), Pacing()
        self._losses = Losses(partial(state.history.ignored, instructors.workspace))
        self._began_ns = time.time_ns()
        self._known_calls = {file.call for file in authored_files(state, instructors.workspace)}

    def check_answers(self) -> None:
        for result in self.questions.answered():
            self._known_calls.add(result.id)
            if result.outcome is Outcome.APPLIED:
                self._losses.note_yes(result.changes)
            self._tally.add(result)

    def land(
        self, mirrors: "LiveMirrors", due: Collection[str], *, is_urgent: bool = False
    ) -> None:
        """If it `is_urgent`, a path is asked about however recently that was last done."""
        taken: Collection[str] = ()
        try:
            with mirrors.finished(due) as batch:
                if batch:
                    self._settle(batch, is_urgent)
                    taken = batch.units
        finally:
            self.pacing.note_attempt({*due, *mirrors.contested()}, taken, time.monotonic())

    def land_all(self, mirrors: "LiveMirrors", *, may_replace: bool) -> None:
        """If it `may_replace` the open question, one has all that needs a yes afterwards."""
        questions = self.questions
        due = mirrors.pending().keys() - questions.waiting(is_urgent=True)
        if due or mirrors.has_ended:
            self.land(mirrors, due, is_urgent=True)
        held_up = questions.waiting(is_urgent=False) - questions.refused
        if may_replace and not held_up.isdisjoint(mirrors.pending()):
            paths, allowed = questions.withdraw(mirrors.sent())
            for result in allowed:
                self._tally.add(result)
            mirrors.reopen(paths)
            self.land(mirrors, mirrors.pending().keys() - questions.refused, is_urgent=True)

    def land_last(self, mirrors: "LiveMirrors", *, has_failed: bool) -> None:
        """What is left ends up applied, behind one question, or recoverable."""
        self._may_use_own_id = not has_failed
        self.check_answers()
        self.land_all(mirrors, may_replace=True)
        if left := mirrors.pending():
            why = f"{listed(sorted(left))} changed again after a no, or could not be read."
            if (kept := self.keep(mirrors, Result(outcome=Outcome.REFUSED, message=why))).message:
                self._tally.note(kept.message)

    def keep(self, mirrors: "LiveMirrors", stopped: Result, call_id: str = "") -> Result:
        """Keep all that is pending for `recover`."""
        with mirrors.finished(mirrors.pending()) as batch:
            if batch is None:
                return stopped
            call = replace(self._call(batch.report), id=call_id or new_id())
            kept = keep_for_recovery(self._state, call, batch.report, self._read_access, stopped)
            if not call_id:
                self._after_part(replace(kept, id=call.id))
            return kept

    def _call(self, report: Report) -> Call:
        own = self._call_for(report)
        self._add_editors(own)
        return replace(self._instructors.over(own), lost_before=self._losses.count(report))

    def _add_editors(self, own: Call) -> None:
        """Those of other conversations, whose unreviewed text has landed since it began."""
        state, calls = self._state, self._instructors.calls
        known = {replace(s, chosen=False) for call in calls for s in call.chain.others}
        for file in authored_files(state, own.workspace, known):
            if file.call not in self._known_calls:
                self._known_calls.add(file.call)
                acting = authors = subjects_of([file])
                with contextlib.suppress(RollbackError):  # Then each author counts as having acted.
                    names = state.history.find(own.workspace, file.call).chain
                    acting = [subject for subject in authors if subject.name in names]
                editor = replace(own, chain=Chain(tuple(acting)), folder="")
                self._instructors.add(own if known.issuperset(acting) else editor, authors)

    def _settle(self, batch: "Batch", is_urgent: bool) -> None:
        report, tally = batch.report, self._tally
        batch.postponed |= batch.units.keys()  # If an error comes, nothing is lost.
        if report.left_out:
            tally.note(f"left out, since these never land: {listed(report.left_out)}.")
        if report.git.left_out:
            tally.note(
                f"left out, since they are above the workspace: {listed(report.git.left_out)}."
            )
        drop_database_reads(since_start := replace(report, began_ns=self._began_ns))
        report.changes, call = since_start.changes, self._call(report)
        parts = Parts()
        if report.changes or report.hidden_changes:
            trial = replace(call, verdicts=Verdicts())
            judge = partial(judge_report, self._state, trial, read_access=self._read_access)
            parts = split(batch, judge)
        if denials := tally.untold(parts.denials):
            result = refused(denials, parts.denied, ran=True)
            tally.add(self._logged(replace(trial, id=new_id()), call.id, lambda: result))
        if parts.allowed:
            is_mixed = parts.asked or self.questions.open or tally.refusal
            is_own, self._may_use_own_id = self._may_use_own_id and not is_mixed, False
            self._apply_or_hold(batch, call, parts.allowed, is_own=is_own)
        if parts.unfit:
            self._keep_unfit(batch, call, parts.unfit)
        asked = {change.path for change in parts.asked}
        if asked and self.questions.postpones(asked, is_urgent=is_urgent):
            units = {batch.units[path] for path in asked if path in batch.units}
            batch.postponed = {path for path, unit in batch.units.items() if unit in units}
            return
        if asked:
            self._may_use_own_id = False
            self._apply_or_hold(batch, call, _with_folders(batch, parts.asked), is_own=False)
        batch.postponed = set()

    def _apply_or_hold(
        self, batch: "Batch", call: Call, changes: list[Change], *, is_own: bool
    ) -> None:
        """With `is_own`, the part has the command's own id, whose outcome is logged later."""
        part = call if is_own else replace(call, id=new_id(), verdicts=Verdicts())
        report, before = report_on(batch, changes), partial(self._before_landing, part.id)
        self._known_calls.add(part.id)
        work = partial(settle, self._state, part, report, self._read_access, lambda _: (), before)
        result = work() if is_own else self._logged(part, call.id, work)
        self._tally.add(result := replace(result, id=part.id))
        paths = {change.path for change in changes}
        if result.outcome is Outcome.INTERRUPTED:  # That was meant for a call that waited for this.
            raise KeyboardInterrupt
        batch.postponed -= paths
        if result.changes and result.outcome in (Outcome.APPLIED, Outcome.HELD):
            self._after_part(result)
        if result.outcome is Outcome.APPLIED:
            self.pacing.note_checkpoint(time.monotonic())
            self._losses.add(landed := self._state.history.changes_of(part.id) or ())
            batch.sent |= {change.path for change in landed}
        elif result.question:
            self.questions.add(result.question, paths)
            batch.sent |= paths

    def _keep_unfit(self, batch: "Batch", call: Call, changes: list[Change]) -> None:
        paths = [change.path for change in changes]
        if moved := [path for path in paths if path in batch.report.conflicts]:
            why = f"{listed(moved)} changed outside too, and that version stays."
        else:
            why = "git had not finished, so its data was not applied."
        part, stopped = replace(call, id=new_id()), Result(outcome=Outcome.REFUSED, message=why)
        report = report_on(batch, _with_folders(batch, changes))
        keep = partial(keep_for_recovery, self._state, part, report, self._read_access, stopped)
        self._after_part(result := self._logged(part, call.id, keep))
        self._tally.note(" ".join((result.message, *result.notes)), topic=why)
        batch.postponed.difference_update(paths)

    def _logged(self, part: Call, whole: str, work: Callable[[], Result]) -> Result:
        log_intent(self._state, part, part.policies.current(), None, part.influences, part_of=whole)
        result = replace(work(), id=part.id)
        log_outcome(self._state, part, result)
        return result


def _with_folders(batch: "Batch", changes: list[Change]) -> list[Change]:
    """With the new folders above them that another part has, and that have not landed."""
    above = folders_above(c.path for c in changes) - {c.path for c in changes} - batch.sent
    return [
        *(
            c
            for c in batch.report.changes
            if c.path in above and not c.in_place and is_folder(c.after)
        ),
        *changes,
    ]
