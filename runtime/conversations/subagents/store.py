"""The stored state of a conversation's subagents, and the reports that their parents get."""

import json
from collections.abc import Callable

from fumehood.approvals import shortened
from fumehood.rollback import is_folder
from fumehood.runtime.agent.messages import Usage, valid_utf8
from fumehood.runtime.agent.subagent import (
    ACTIVE,
    PAUSED,
    REPORTED,
    STOPPED,
    Agent,
    AgentEvent,
    AgentState,
)
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Outcome, count, listed
from fumehood.runtime.state.state import State

from ..storage.journal import entries, may_have_applied
from ..storage.questions import withdraw_all
from ..storage.store import ConversationStore
from ..storage.transcript import enqueue

SUMMARY_BYTES = 16_000
OnChange = Callable[[Agent], object] | None


class SubagentStore:
    """Reads and updates subagents. Every change of state follows the transition table."""

    def __init__(self, store: ConversationStore, state: State, on_change: OnChange = None) -> None:
        self.store, self._state, self._on_change = store, state, on_change

    def add(self, agent: str, loop: str, /, **facts: object) -> None:
        body = json.dumps(self.store.redactor.json(facts))
        self.store.insert("agents", id=agent, parent=loop, body=body, state="queued")

    def all(self) -> list[Agent]:
        return self._select("1")

    def of(self, loop: str) -> list[Agent]:
        """Those that this loop has spawned."""
        return self._select("agents.parent = ?", loop)

    def get(self, agent: str) -> Agent:
        return self._select("agents.id = ?", agent)[0]

    def is_gone(self, agent: str) -> bool:
        """Cancelled, or rewound away."""
        return not self._select("agents.id = ? AND state != ?", agent, AgentState.CANCELLED)

    def held(self, loop: str) -> list[tuple[str, str]]:
        """The loop's held subagents, each with its question."""
        where = "conversation = ? AND parent = ? AND state = ?"
        query = f"SELECT id, question FROM agents WHERE {where}"
        return self.store.rows(query, self.store.id, loop, AgentState.HELD)

    def count_unfinished(self) -> int:
        query = "SELECT state, count(*) FROM agents WHERE conversation = ? GROUP BY state"
        counts = self.store.rows(query, self.store.id)
        return sum(n for state, n in counts if state in ACTIVE | PAUSED)

    def to_cancel(self) -> list[Agent]:
        return self._select("doomed AND state != 'cancelled'")

    def _select(self, clause: str, *values: object) -> list[Agent]:
        query = f"""
            SELECT id, body, state, summary, question,
                input_tokens, output_tokens, cached_tokens, replies, cost
            FROM agents JOIN loops USING (id) WHERE agents.conversation = ? AND {clause}
            ORDER BY agents.rowid
        """
        found, rows = [], self.store.rows(query, self.store.id, *values)
        for key, text, state, summary, question, *used in rows:
            body = json.loads(text)
            body |= {"chain": tuple(body["chain"]), "state": AgentState(state)}
            found.append(Agent(key, summary=summary, question=question, usage=Usage(*used), **body))
        return found

    def lineage(self, loop: str) -> str:
        return str(self.store.rows("SELECT lineage FROM loops WHERE id = ?", loop)[0][0])

    def move(
        self, key: str, event: AgentEvent, summary: str = "", question: str | None = None
    ) -> None:
        store, agent = self.store, self.get(key)
        if (state := agent.state.after(event)) is None:
            verb = event.replace("_", " ")
            raise FumehoodError(f"cannot {verb} {key}: it is {agent.state}", Outcome.REFUSED)
        if event is AgentEvent.CANCEL:
            self.cancel_below(key)
        elif state in STOPPED:  # Or they would wait to go on with a task that has ended.
            for child in self._below(key):
                if self.get(child.id).state in PAUSED:
                    self.move(child.id, AgentEvent.INTERRUPT)
        summary = store.redactor.text(valid_utf8(summary))
        report = self._report(agent, state, summary) if state in REPORTED else ""
        query = """
            UPDATE agents SET state = ?, summary = ?, question = ?, doomed = doomed AND ?
            WHERE id = ? AND state = ? RETURNING parent
        """
        values = (state, summary, question, state not in REPORTED, key, agent.state)
        with store.transaction():
            for (parent,) in store.rows(query, *values):
                if report:
                    enqueue(store, parent, report, key)
                    store.insert("ends", agent=key, state=state, summary=summary)
        self.notify(key)

    def notify(self, key: str) -> None:
        if self._on_change:
            self._on_change(self.get(key))

    def cancel_below(self, loop: str) -> None:
        """Cancel a loop's descendants, none active, and withdraw its and their held changes."""
        lineage = self.lineage(loop)
        withdraw_all(self.store, self._state, "the work that it was for was cancelled", lineage)
        for agent in self._below(loop):
            if self.get(agent.id).state.after(AgentEvent.CANCEL):
                self.move(agent.id, AgentEvent.CANCEL)

    def _below(self, loop: str) -> list[Agent]:
        """The youngest first."""
        lineage = self.lineage(loop)
        clause = "id != ? AND substr(lineage, 1, ?) = ?"
        return self._select(clause, loop, len(lineage), lineage)[::-1]

    def suspend_orphans(self) -> None:
        """For a new owner: suspend the active subagents, whose threads died with the last one."""
        for agent in self.all():
            if agent.state in ACTIVE:
                self.move(agent.id, AgentEvent.SUSPEND)

    def _report(self, agent: Agent, state: AgentState, words: str) -> str:
        """The parent's report. The summary is quoted by line, so that it cannot fake a record."""
        lines = [heading(agent, state), f"fumehood's record: {self.record_of(agent.id)}"]
        if words:
            text = clipped(words.encode(), SUMMARY_BYTES).decode(errors="replace")
            is_done = state is AgentState.DONE
            lines += ["Its own summary, which is only a claim:" if is_done else "Why:"]
            lines += [f"> {line}" for line in text.splitlines()]
        return "\n".join(lines)

    def record_of(self, loop: str) -> str:
        """What a loop and its descendants have done so far, as the runtime saw it."""
        calls, history = entries(self.store, self.lineage(loop)), self._state.history
        changed, unapplied = dict[str, None](), dict[str, None]()
        for call in filter(may_have_applied, calls):
            if not history.has(call.id):
                unapplied |= dict.fromkeys(call.result["paths"] if call.result else ())
            elif not (checkpoint := history.find(self._state.workspace, call.id)).undone:
                changes = history.load(checkpoint.stage).manifest.changes
                changed |= {c.path: None for c in changes if not is_folder(c.after or c.before)}
        results = [call.result for call in calls if call.result]
        failed = sum(bool(result["status"]) or result["outcome"] != "applied" for result in results)
        hosts = dict.fromkeys(host for result in results for host in result["hosts"])
        denials = dict.fromkeys(denial for result in results for denial in result["denials"])
        paths = sorted(changed, key=lambda path: path.startswith(".git/"))
        total = count(len(calls), "call")
        parts = [f"{total}, of which {failed:,} did not succeed" if failed else total]
        parts.append(f"changed {listed(paths, 30)}" if changed else "changed no file")
        if unapplied:
            parts.append(f"changes to {listed(unapplied, 10)} were not applied")
        if hosts:
            parts.append(f"reached {listed(hosts, 10)}")
        if denials:
            parts.append(f"denied: {listed(denials, 5).rstrip('.')}")
        return "; ".join(parts) + "."


def heading(agent: Agent, state: AgentState) -> str:
    return f"[Subagent {agent.id} ({shortened(agent.goal, 80)}): {state}]"
