"""A worker's state, as one job sees it."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from fumehood import approvals, credentials, rollback
from fumehood.approvals import Item, Question
from fumehood.frozen import frozen
from fumehood.policy import Chain, Notify
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.notifier import Notifier
from fumehood.runtime.state.state import State, log_recovery

from .job_queue import JobQueue
from .questions import StoredQuestion, lines_of, lines_text


class DeferredNotifier(Notifier):
    """A question is raised again wherever its job goes on, and must be announced once."""

    def __init__(self, real: Notifier) -> None:
        self._real, self._pending = real, dict[str, list[Notify]]()

    def announce(self, notify: Notify, question: Question) -> None:
        self._pending.setdefault(question.id, []).append(notify)

    def release(self, question: Question) -> None:
        for notify in self._pending.pop(question.id, ()):
            self._real.announce(notify, question)


@frozen
class JobState(State):
    """The policy, secrets, skills and audit log are the worker's.

    Questions, checkpoints, conversations and private homes are the job's own, and go with it: the
    fleet's database has what must last. So no grant of the worker's holds for a job, and jobs
    share no cache.
    """

    is_lasting: ClassVar[bool] = False
    notifier: DeferredNotifier
    queue: JobQueue
    chains: dict[str, Chain]
    """That of each call whose changes were applied here."""

    def before_landing(self, call_id: str, chain: Chain) -> None:
        self.chains[call_id] = chain

    def what_is_asked(
        self, chain: Chain, workspace: str, command: str, content: bytes, items: list[Item]
    ) -> str:
        """Without the places of the workspace and the rules, which are others on each worker."""
        subjects = [(subject.name, subject.digest) for subject in chain.others]
        asked = [(item.action, item.target, item.other_approver) for item in items]
        return ascii((subjects, chain.depth, command, content, asked))


def open_job_state(worker: State, folder: Path, workspace: str) -> JobState:
    questions, checkpoints = _in_memory(approvals.SCHEMA), _in_memory(rollback.SCHEMA)
    parts = (lambda: checkpoints, worker.git, worker.git_index.equivalent, log_recovery)

    def close() -> None:
        questions.close()
        checkpoints.close()
        worker.scanner.drop(workspace)

    def render(question: Question, fingerprint: str | None) -> tuple[StoredQuestion, list[Line]]:
        redact = worker.redactor.text
        lines = lines_of(lines_text(ApprovalService(state).lines(question), redact))
        return StoredQuestion.of(question, fingerprint, redact), lines

    state = JobState(
        chains={},
        workspace=workspace,
        conversations_root=folder / "talks",
        homes=folder / "homes",
        queue=JobQueue(lambda: questions, render),
        notifier=DeferredNotifier(worker.notifier),
        history=rollback.History(folder / "checkpoints", *parts, blobs_for_all=True),
        close=close,
        folder=worker.folder,
        user_policy=worker.user_policy,
        git=worker.git,
        scanner=worker.scanner,
        git_index=worker.git_index,
        audit=worker.audit,
        approvals_db=worker.approvals_db,
        vault=worker.vault,
        issued=credentials.IssuedTokens(),
        redactor=worker.redactor,
    )
    return state


def _in_memory(schema: Sequence[str]) -> sqlite3.Connection:
    connection = sqlite3.connect(
        ":memory:", isolation_level=None, check_same_thread=False, cached_statements=0
    )
    connection.executescript("".join(schema))
    return connection
