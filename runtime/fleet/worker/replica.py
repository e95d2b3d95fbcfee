"""Replicates a job's checkpoints and questions to the fleet's database.

Guarantees: checkpoints are stored in the order in which they were applied, under their calls' ids,
so whoever resumes the job has the same workspace, and knows which calls not to repeat. An answer
goes through the approval service, which judges held changes again by this machine's policy.
"""

import json
import threading
from dataclasses import astuple, replace

from fumehood.approvals import Question, State as Status
from fumehood.rollback import Change, Workspace
from fumehood.runtime.gate.approval.answerer import Vouched
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.gate.authorship import subjects_of

from ..job_state import JobState
from ..questions import StoredQuestion, altered, lines_text
from .changeset_zip import packed, unpacked
from .lease import HELD, Lease

_CHECKPOINT = f"""
    INSERT INTO fumehood.landings (job, number, call, chain, parcel)
    SELECT %(job)s, %(number)s, %(call)s, %(chain)s, %(parcel)s WHERE {HELD}
    ON CONFLICT DO NOTHING
"""
_ASK = f"""
    INSERT INTO fumehood.questions (job, id, body, lines, parcel, follows, other, expires)
    SELECT %(job)s, %(id)s, %(body)s, %(lines)s, %(parcel)s, %(follows)s, %(other)s,
        now() + %(seconds)s * interval '1 second'
    WHERE {HELD} ON CONFLICT DO NOTHING
"""
_USE = f"UPDATE fumehood.questions SET used = true WHERE job = %(job)s AND id = %(id)s AND {HELD}"
_ANSWER = """
    SELECT allow, why, on_behalf_of, answered_by, expires <= now(),
        allow IS NULL OR checksum = fumehood.checksum(q)
    FROM fumehood.questions q WHERE job = %(job)s AND id = %(id)s
"""


class Replica:
    """Keeps one job's local state and its rows in the database equal."""

    def __init__(self, lease: Lease, state: JobState, requester: str) -> None:
        self.lease, self.state, self.requester = lease, state, requester
        self._history, self._workspace = state.history, Workspace(state.workspace)
        self._stored: set[tuple[str, bool]] = set()
        """The calls that the database has, each with False for its changes or True for its undo."""
        self._asked, self._unused = set[str](), set[str]()
        self._awaited: set[str] = set()
        self._lock = threading.Lock()

    def has_checkpoint(self, call: str, *, is_undoing: bool) -> None:
        """Notes that the database has it."""
        self._stored.add((call, is_undoing))

    def has_question(self, key: str, *, is_used: bool) -> None:
        """Notes that the database has it."""
        with self._lock:
            self._asked.add(key)
            if not is_used:
                self._unused.add(key)

    def withdraw(self, key: str) -> None:
        self.lease.read("SELECT fumehood.withdraw(%(job)s, %(id)s)", id=key)

    def store(self) -> None:
        """Writes the checkpoints and undos that the database does not have yet."""
        with self._lock:
            checkpoints = self._history.log(self._workspace.root)[::-1]
            undone = sorted((c for c in checkpoints if c.undone), key=lambda c: c.moved_ns)
            events = [(c, False) for c in checkpoints] + [(c, True) for c in undone]
            for checkpoint, is_undoing in events:
                if (checkpoint.id, is_undoing) not in self._stored:
                    self.lease.write(
                        _CHECKPOINT,
                        number=len(self._stored),
                        call=checkpoint.id,
                        chain=None if is_undoing else self._chain_of(checkpoint.id),
                        parcel=None if is_undoing else packed(self._history, checkpoint.stage),
                    )
                    self._stored.add((checkpoint.id, is_undoing))
            for key in list(self._unused):
                if any(question.state is Status.USED for question in self.state.queue.find(key)):
                    self.lease.write(_USE, id=key)
                    self._unused.remove(key)

    def _chain_of(self, call: str) -> str:
        chain = self.state.chains[call]
        own = (f for f in self._history.authors.files(self._workspace.root) if f.call == call)
        subjects, authors = (list(map(astuple, some)) for some in (chain.others, subjects_of(own)))
        return json.dumps({"subjects": subjects, "depth": chain.depth, "authors": authors})

    def changes(self) -> list[Change]:
        applied = (self._history.load(c.stage) for c in self._history.log(self._workspace.root))
        return [change for changes in applied for change in changes.manifest.changes]

    def publish(self, key: str) -> None:
        """Puts a question that the job waits for to the fleet, unless it is there."""
        if key not in self._asked:
            self._put(self.state.queue.find(key)[0])
        self._awaited.add(key)

    def relay(self, question: Question) -> None:
        """Put a waiting question to the fleet, and act on its answer if there is one."""
        self.publish(question.id)
        found = self.lease.read(_ANSWER, id=question.id) or [(None, "", "", "", True, True)]
        allow, why, on_behalf_of, by, is_late, is_intact = found[0]
        if not is_intact:
            raise altered(f"question {question.id}")
        queue = self.state.queue
        if allow is not None and queue.is_waiting(question.id):
            answer = Vouched(allow, False, why, on_behalf_of, f"role {by}", by != self.requester)
            ApprovalService(self.state).answer(question.id, answer)
        elif is_late and allow is None and queue.move(question.id, Status.WAITING, Status.EXPIRED):
            about = {"call": question.call, "question": question.id, "chain": question.chain}
            self.state.audit.append("expired", **about)

    def awaited(self) -> list[str]:
        """The questions that steps are waiting for."""
        return sorted(filter(self.state.queue.is_waiting, self._awaited))

    def _put(self, question: Question) -> None:
        state, redact = self.state, self.state.redactor.text
        stage = question.context["stage"] if question.holds_stage else None
        self.store()
        zipped = stage and packed(self._history, stage)
        with self._history.lock(self._workspace.root):
            applied, shown = self._history.log(self._workspace.root), question
            follows = sum(checkpoint.time <= question.created for checkpoint in applied)
            if zipped and follows == len(applied):  # Exactly as an adopter will find it.
                changes = unpacked(self._history, self._workspace, zipped)
                shown = replace(question, context={**question.context, "stage": changes.digest})
            lines = lines_text(ApprovalService(state).lines(shown), redact)
        self.lease.write(
            _ASK,
            id=question.id,
            body=StoredQuestion.of(question, state.queue.fingerprint(question.id), redact).text(),
            lines=lines,
            parcel=zipped,
            follows=follows,
            other=question.needs_other_approver,
            seconds=question.expires - question.created,
        )
        self.has_question(question.id, is_used=False)
        state.notifier.release(replace(question, workspace=f"job {self.lease.job}"))
