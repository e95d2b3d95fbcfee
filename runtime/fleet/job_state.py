"""A worker's state, as one job sees it."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from fumehood import approvals, rollback
from fumehood.approvals import Item, Question
from fumehood.policy import Chain, Notify
from fumehood.runtime.state.notifier import Notifier
from fumehood.runtime.state.state import State


class _Deferred(Notifier):
    """A question is raised again wherever its job goes on, and must be announced once."""

    def __init__(self, real: Notifier) -> None:
        self._real, self._ways = real, dict[str, list[Notify]]()

    def announce(self, notify: Notify, question: Question) -> None:
        self._ways.setdefault(question.id, []).append(notify)

    def release(self, question: Question) -> None:
        for notify in self._ways.pop(question.id, ()):
            self._real.announce(notify, question)


class JobState(State):
    """The policy, secrets, skills and audit log are the worker's.

    Questions, checkpoints, conversations and private homes are the job's own, and go with it: the
    fleet's database has what must last. So no grant of the worker's holds for a job, and jobs
    share no cache.
    """

    is_lasting = False

    def __init__(self, shared: State, folder: Path, workspace: str) -> None:
        vars(self).update(vars(shared))
        self.workspace, self.talks, self._homes = workspace, folder / "talks", folder / "homes"
        self._connections: list[sqlite3.Connection] = []
        self.announcer = self.deferred = _Deferred(shared.announcer)
        self.queue = approvals.Queue(self._in_memory(approvals.SCHEMA))
        ledger, equivalent = self._in_memory(rollback.SCHEMA), shared.git_index.equivalent
        parts = (ledger, shared.git, equivalent, self.tell_recovery)
        self.history = rollback.History(folder / "checkpoints", *parts, blobs_for_all=True)

    def _in_memory(self, schema: Sequence[str]) -> Callable[[], sqlite3.Connection]:
        connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=0
        )
        self._connections.append(connection)
        connection.executescript("".join(schema))
        return lambda: connection

    def what_is_asked(
        self, chain: Chain, workspace: str, command: str, content: bytes, items: list[Item]
    ) -> str:
        """Without the places of the workspace and the rules, which are others on each worker."""
        subjects = [(subject.name, subject.digest) for subject in chain.others]
        asked = [(item.action, item.target, item.other_approver) for item in items]
        return ascii((subjects, chain.depth, command, content, asked))

    def private_home(self, key: str) -> Path:
        return self._homes / key

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self.surveyor.drop(self.workspace)
