"""Replicates a job's checkpoints and questions to the fleet's database.

Guarantees: checkpoints are stored in the order in which they were applied, under their calls' ids,
so whoever resumes the job has the same workspace, and knows which calls not to repeat. An answer
goes through the approval service, which judges held changes again by this machine's policy.
"""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fumehood.approvals import Question, State as Status
from fumehood.rollback import Change, Workspace
from fumehood.runtime.gate.approval.answerer import Vouched
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.skills.catalog import skill_named

from ..job_state import JobState
from ..questions import StoredQuestion, lines_text
from .changeset_zip import packed, unpacked
from .lease import HELD, Lease

_FOR_EVER = 1e9  # It is the database that says when a question has expired.
_CHECKPOINT = f"""
    INSERT INTO fumehood.landings SELECT %(job)s, %(number)s, %(call)s, %(parcel)s WHERE {HELD}
    ON CONFLICT DO NOTHING
"""
_ASK = f"""
    INSERT INTO fumehood.questions (job, id, body, lines, parcel, follows, other, expires)
    SELECT %(job)s, %(id)s, %(body)s, %(lines)s, %(parcel)s, %(follows)s, %(other)s,
        now() + %(seconds)s * interval '1 second'
    WHERE {HELD} ON CONFLICT DO NOTHING
"""
_USE = f"UPDATE fumehood.questions SET used = true WHERE job = %(job)s AND id = %(id)s AND {HELD}"
# Its age is counted on the database's clock, and an answer that came in time stays good.
_ASKED = """
    SELECT body, parcel, extract(epoch FROM coalesce(answered, now()) - created)::float, used
    FROM fumehood.questions WHERE job = %(job)s AND id = %(id)s
"""
_ANSWER = """
    SELECT allow, why, on_behalf_of, answered_by, expires <= now() FROM fumehood.questions
    WHERE job = %(job)s AND id = %(id)s
"""


class Replica:
    """Keeps one job's local state and its rows in the database equal."""

    def __init__(self, lease: Lease, state: JobState, scratch: Path, requester: str) -> None:
        self._lease, self._state, self._scratch = lease, state, scratch
        self._requester, self._history = requester, state.history
        self._workspace = Workspace(state.workspace)
        self._stored: set[tuple[str, bool]] = set()
        """The calls that the database has, each with False for its changes or True for its undo."""
        self._asked, self._unused = set[str](), set[str]()
        self._awaited: set[str] = set()
        self._lock = threading.Lock()

    def restore(self, given: Mapping[str, str]) -> None:
        """`given` are the job's policy files. Held changes go where they stood among the rest."""
        read = self._lease.read
        calls = read("SELECT call FROM fumehood.landings WHERE job = %(job)s ORDER BY number")
        query = "SELECT id, follows FROM fumehood.questions WHERE job = %(job)s ORDER BY created"
        asked = read(query)
        for number in range(len(calls) + 1):
            for key in (key for key, follows in asked if follows == number):
                self._restore_question(key, given)
            if number < len(calls):
                self._restore_checkpoint(number, calls[number][0])

    def _restore_checkpoint(self, number: int, call: str) -> None:
        query = "SELECT parcel FROM fumehood.landings WHERE job = %(job)s AND number = %(number)s"
        zipped = self._lease.read(query, number=number)[0][0]
        if zipped is None:
            self._history.reverse(self._workspace.root, call, undone=False)
        else:
            changes = unpacked(self._history, self._workspace, zipped)
            self._history.apply(changes, call, "an earlier call of the job", ())
        self._stored.add((call, zipped is None))

    def _restore_question(self, key: str, given: Mapping[str, str]) -> None:
        body, zipped, age, used = self._lease.read(_ASKED, id=key)[0]
        stored, now = StoredQuestion.read(body), time.time()
        question = stored.question(key, self._workspace.root, now - age, now + _FOR_EVER)
        given = {**given, **self._accepted(stored.chain)}
        context = {**question.context, "given": given, "requester": [self._requester]}
        if question.holds_stage:
            context["stage"] = unpacked(self._history, self._workspace, zipped).digest
        status = Status.USED if used else Status.WAITING
        self._state.queue.put(replace(question, context=context, state=status), stored.fingerprint)
        self._asked.add(key)
        if not used:
            self._unused.add(key)

    def _accepted(self, chain: Sequence[str]) -> dict[str, str]:
        """The draft policies of those of its skills that are installed here."""
        names = (name.removeprefix("skill:") for name in chain if name.startswith("skill:"))
        skills = (skill_named(name, str(self._scratch), self._state.folder) for name in names)
        return {os.fspath(path): "" for skill in skills if skill for path in skill.policy_files}

    def store(self) -> None:
        """Writes the checkpoints and undos that the database does not have yet."""
        with self._lock:
            checkpoints = self._history.log(self._workspace.root)[::-1]
            undone = sorted((c for c in checkpoints if c.undone), key=lambda c: c.moved_ns)
            events = [(c, False) for c in checkpoints] + [(c, True) for c in undone]
            for checkpoint, is_undoing in events:
                if (checkpoint.id, is_undoing) not in self._stored:
                    zipped = None if is_undoing else packed(self._history, checkpoint.stage)
                    number = len(self._stored)
                    self._lease.write(_CHECKPOINT, number=number, call=checkpoint.id, parcel=zipped)
                    self._stored.add((checkpoint.id, is_undoing))
            for key in list(self._unused):
                if self._state.queue.find(key)[0].state is Status.USED:
                    self._lease.write(_USE, id=key)
                    self._unused.remove(key)

    def changes(self) -> list[Change]:
        applied = (self._history.load(c.stage) for c in self._history.log(self._workspace.root))
        return [change for changes in applied for change in changes.manifest.changes]

    def relay(self, question: Question) -> None:
        """Put a waiting question to the fleet, and act on its answer if there is one."""
        if question.id not in self._asked:
            self._put(question)
        self._awaited.add(question.id)
        found = self._lease.read(_ANSWER, id=question.id)
        allow, why, on_behalf_of, by, is_late = found[0] if found else (None, "", "", "", True)
        queue = self._state.queue
        if allow is not None and queue.is_waiting(question.id):
            answer = Vouched(allow, False, why, on_behalf_of, f"role {by}", by != self._requester)
            ApprovalService(self._state).answer(question.id, answer)
        elif is_late and allow is None and queue.move(question.id, Status.WAITING, Status.EXPIRED):
            about = {"call": question.call, "question": question.id, "chain": question.chain}
            self._state.audit.append("expired", **about)

    def awaited(self) -> list[str]:
        """The questions that steps are waiting for."""
        return sorted(filter(self._state.queue.is_waiting, self._awaited))

    def _put(self, question: Question) -> None:
        state, redact = self._state, self._state.redactor.text
        stage = question.context["stage"] if question.holds_stage else None
        self.store()
        applied = self._history.log(self._workspace.root)
        self._lease.write(
            _ASK,
            id=question.id,
            body=StoredQuestion.of(question, state.queue.fingerprint(question.id), redact).text(),
            lines=lines_text(ApprovalService(state).lines(question), redact),
            parcel=stage and packed(self._history, stage),
            follows=sum(checkpoint.time <= question.created for checkpoint in applied),
            other=question.needs_other_approver,
            seconds=question.expires - question.created,
        )
        with self._lock:
            self._asked.add(question.id)
            self._unused.add(question.id)
        state.notifier.release(replace(question, workspace=f"job {self._lease.job}"))
