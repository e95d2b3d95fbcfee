"""A job's checkpoints and questions, kept equal here and in the fleet's database.

Guarantees: checkpoints are stored in the order in which they landed, under their calls' ids, so
whoever takes the job up has the same workspace, and knows which calls not to repeat. An answer
reaches a question through the desk, which judges held changes again by this machine's policy.
"""

import base64
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fumehood.approvals import Question
from fumehood.approvals import State as Status
from fumehood.rollback import Change, Workspace

from ..answerer import Vouched
from ..desk import Desk
from .job_state import JobState
from .parcel import packed, unpacked
from .tenure import HELD, Tenure
from .ticket import Ticket, lines_text

_LAND = f"""
    INSERT INTO fumehood.landings SELECT %(job)s, %(number)s, %(call)s, %(parcel)s WHERE {HELD}
    ON CONFLICT DO NOTHING
"""
# An id can come again with another key, if this machine's policy asks for more.
_ASK = f"""
    INSERT INTO fumehood.questions AS q (job, id, key, body, lines, parcel, follows, other, expires)
    SELECT %(job)s, %(id)s, %(key)s, %(body)s, %(lines)s, %(parcel)s, %(follows)s, %(other)s,
        now() + %(seconds)s * interval '1 second'
    WHERE {HELD}
    ON CONFLICT (job, id) DO UPDATE
    SET key = excluded.key, body = excluded.body, lines = excluded.lines, other = excluded.other,
        allow = NULL, answered = NULL, answered_by = NULL
    WHERE q.key != excluded.key
"""
_ANSWER = """
    SELECT allow, why, on_behalf_of, answered_by, expires <= now() FROM fumehood.questions
    WHERE job = %(job)s AND id = %(id)s
"""


class Replica:
    def __init__(self, tenure: Tenure, state: JobState, scratch: Path, requester: str) -> None:
        self._tenure, self._state, self._scratch = tenure, state, scratch
        self._requester, self._history = requester, state.history
        self._workspace = Workspace(state.workspace)
        self._stored: set[tuple[str, bool]] = set()
        """Each call whose landing the database has, and with True its undoing."""
        self._rows: dict[str, str] = {}
        """For a question's id here, its id in the database."""
        self._lock = threading.Lock()

    def restore(self, given: Sequence[str]) -> None:
        """`given` are the job's policy files. Held changes go where they stood among the rest."""
        read = self._tenure.read
        calls = read("SELECT call FROM fumehood.landings WHERE job = %(job)s ORDER BY number")
        held = read(
            "SELECT id, follows FROM fumehood.questions WHERE job = %(job)s AND parcel IS NOT NULL"
        )
        for number in range(len(calls) + 1):
            for key in (key for key, follows in held if follows == number):
                self._restore_held(key, given)
            if number < len(calls):
                self._restore_landing(number, calls[number][0])

    def _restore_landing(self, number: int, call: str) -> None:
        query = "SELECT parcel FROM fumehood.landings WHERE job = %(job)s AND number = %(number)s"
        parcel = self._tenure.read(query, number=number)[0][0]
        if parcel is None:
            self._history.reverse(self._workspace.root, call, undone=False)
        else:
            stage = unpacked(self._history, self._workspace, parcel, self._scratch)
            self._history.apply(stage, call, "an earlier call of the job", ())
        self._stored.add((call, parcel is None))

    def _restore_held(self, key: str, given: Sequence[str]) -> None:
        # Its time is counted on the database's clock, and an answer in time is good.
        query = """
            SELECT body, parcel, extract(epoch FROM coalesce(answered, now()) - created)::float
            FROM fumehood.questions WHERE job = %(job)s AND id = %(id)s
        """
        body, parcel, age = self._tenure.read(query, id=key)[0]
        stage = unpacked(self._history, self._workspace, parcel, self._scratch)
        now = time.time()
        question = Ticket.read(body).question(key, self._workspace.root, now - age, now + 1e9)
        files = {path: base64.b64encode(Path(path).read_bytes()).decode() for path in given}
        context = {"stage": stage.digest, "given": files, "requester": [self._requester]}
        self._state.queue.put(
            replace(question, kind="changes", context={**question.context, **context})
        )
        self._rows[key] = key

    def store(self) -> None:
        """Whatever has landed here, or been undone, and is not in the database yet."""
        with self._lock:
            checkpoints = self._history.log(self._workspace.root)[::-1]
            undone = sorted((c for c in checkpoints if c.undone), key=lambda c: c.moved_ns)
            for checkpoint, is_undoing in (
                *((c, False) for c in checkpoints),
                *((c, True) for c in undone),
            ):
                if (checkpoint.id, is_undoing) not in self._stored:
                    parcel = None if is_undoing else packed(self._history, checkpoint.stage)
                    number = len(self._stored)
                    self._tenure.write(_LAND, number=number, call=checkpoint.id, parcel=parcel)
                    self._stored.add((checkpoint.id, is_undoing))

    def changes(self) -> list[Change]:
        stages = (self._history.load(c.stage) for c in self._history.log(self._workspace.root))
        return [change for stage in stages for change in stage.manifest.changes]

    def relay(self, question: Question) -> None:
        """Put a waiting question to the fleet, and act on its answer if there is one."""
        if question.id not in self._rows:
            self._rows[question.id] = self._put(question)
        found = self._tenure.read(_ANSWER, id=self._rows[question.id])
        allow, why, on_behalf_of, by, is_late = found[0] if found else (None, "", "", "", True)
        if allow is not None:
            answer = Vouched(allow, False, why, on_behalf_of, f"role {by}", by != self._requester)
            Desk(self._state).answer(question.id, answer)
        elif is_late and self._state.queue.move(question.id, Status.WAITING, Status.EXPIRED):
            about = {"call": question.call, "question": question.id, "chain": question.chain}
            self._state.audit.append("expired", **about)

    def _put(self, question: Question) -> str:
        redact = self._state.redactor.text
        ticket, lines = Ticket.of(question, redact), Desk(self._state).lines(question)
        text = lines_text(lines, redact)
        stage = question.context["stage"] if question.holds_stage else None
        key = ticket.key(text + (stage or ""))
        query = "SELECT id FROM fumehood.questions WHERE job = %(job)s AND key = %(key)s"
        if same := self._tenure.read(query, key=key):
            return str(same[0][0])
        self.store()
        landed = self._history.log(self._workspace.root)
        self._tenure.write(
            _ASK,
            id=question.id,
            key=key,
            body=ticket.text(),
            lines=text,
            parcel=stage and packed(self._history, stage),
            follows=sum(checkpoint.time <= question.created for checkpoint in landed),
            other=question.needs_other_approver,
            seconds=question.expires - question.created,
        )
        self._state.deferred.release(replace(question, workspace=f"job {self._tenure.job}"))
        return question.id
