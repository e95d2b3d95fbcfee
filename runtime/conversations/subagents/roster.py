"""The stored state of a conversation's subagents. Every change of it is a move of the table."""

import json
from collections.abc import Callable

from fumehood.frozen import frozen
from fumehood.runtime.agent.messages import Usage
from fumehood.runtime.agent.telling import sendable
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State as Home

from ..held import withdraw
from ..store import Book
from ..transcript import post
from .report import report_on
from .states import ACTIVE, PAUSED, REPORTED, STOPPED, Event, State, after


@frozen
class Agent:
    id: str
    parent: str | None
    """The subagent above it, if there is one."""
    goal: str
    role: str
    chain: tuple[str, ...]
    depth: int
    priority: int
    state: State
    summary: str
    """Its own last words, or why it stopped."""
    question: str | None
    usage: Usage


class Roster:
    def __init__(self, book: Book, home: Home, tell: Callable[[Agent], object] = bool) -> None:
        self.book, self._home, self._tell = book, home, tell

    def enrol(self, agent: str, loop: str, /, **facts: object) -> None:
        self.book.insert("agents", id=agent, parent=loop, body=json.dumps(facts), state="queued")

    def all(self) -> list[Agent]:
        return self._select("1")

    def of(self, loop: str) -> list[Agent]:
        """Those that this loop has spawned."""
        return self._select("agents.parent = ?", loop)

    def get(self, agent: str) -> Agent:
        return self._select("agents.id = ?", agent)[0]

    def is_gone(self, agent: str) -> bool:
        """Cancelled, or rewound away."""
        return not self._select("agents.id = ? AND state != ?", agent, State.CANCELLED)

    def held(self, loop: str) -> list[tuple[str, str]]:
        """Each with its question."""
        query = (
            "SELECT id, question FROM agents WHERE conversation = ? AND parent = ? AND state = ?"
        )
        return self.book.rows(query, self.book.id, loop, State.HELD)

    def unended(self) -> int:
        query = "SELECT state, count(*) FROM agents WHERE conversation = ? GROUP BY state"
        return sum(
            n for state, n in self.book.rows(query, self.book.id) if state in ACTIVE | PAUSED
        )

    def doomed(self) -> list[Agent]:
        return self._select("doomed AND state != 'cancelled'")

    def _select(self, clause: str, *values: object) -> list[Agent]:
        query = f"""
            SELECT id, body, state, summary, question,
                input_tokens, output_tokens, cached_tokens, replies
            FROM agents JOIN loops USING (id) WHERE agents.conversation = ? AND {clause}
            ORDER BY agents.rowid
        """
        found = []
        for key, text, state, summary, question, *used in self.book.rows(
            query, self.book.id, *values
        ):
            body = json.loads(text)
            body |= {"chain": tuple(body["chain"]), "state": State(state), "usage": Usage(*used)}
            found.append(Agent(key, summary=summary, question=question, **body))
        return found

    def lineage(self, loop: str) -> str:
        return str(self.book.rows("SELECT lineage FROM loops WHERE id = ?", loop)[0][0])

    def move(self, key: str, event: Event, summary: str = "", question: str | None = None) -> None:
        book, agent = self.book, self.get(key)
        if (state := after(agent.state, event)) is None:
            verb = event.replace("_", " ")
            raise FumehoodError(f"cannot {verb} {key}: it is {agent.state}", Outcome.REFUSED)
        if event is Event.CANCEL:
            self.cancel_below(key)
        elif state in STOPPED:  # Or they would wait to go on with a task that has ended.
            for child in self._below(key):
                if self.get(child.id).state in PAUSED:
                    self.move(child.id, Event.INTERRUPT)
        summary, report = sendable(summary), ""
        if state in REPORTED:
            report = report_on(book, self._home, agent, state, summary, self.lineage(key))
        query = """
            UPDATE agents SET state = ?, summary = ?, question = ?, doomed = doomed * ?
            WHERE id = ? AND state = ? RETURNING parent
        """
        values = (state, summary, question, state not in REPORTED, key, agent.state)
        with book.together():
            for (parent,) in book.rows(query, *values):
                if report:
                    post(book, parent, report, key)
                    book.insert("ends", agent=key, state=state, summary=summary)
        self.tell(key)

    def tell(self, key: str) -> None:
        self._tell(self.get(key))

    def cancel_below(self, loop: str) -> None:
        """With the questions of their held changes, and of the loop's own. None may be active."""
        lineage = self.lineage(loop)
        withdraw(self.book, self._home, "the work that it was for was cancelled", lineage)
        for agent in self._below(loop):
            if after(self.get(agent.id).state, Event.CANCEL):
                self.move(agent.id, Event.CANCEL)

    def _below(self, loop: str) -> list[Agent]:
        """The youngest first."""
        lineage = self.lineage(loop)
        return self._select("id != ? AND substr(lineage, 1, ?) = ?", loop, len(lineage), lineage)[
            ::-1
        ]

    def suspend_orphans(self) -> None:
        """For a new owner: what is active has lost its thread."""
        for agent in self.all():
            if agent.state in ACTIVE:
                self.move(agent.id, Event.SUSPEND)
