"""What a parent is told of a subagent: its own words, and what the runtime saw it do."""

from typing import TYPE_CHECKING

from fumehood.approvals import shortened
from fumehood.rollback import is_folder
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import count, listed
from fumehood.runtime.state.state import State as Home

from ..journal import entries, may_have_landed
from ..store import Book
from .states import State

if TYPE_CHECKING:
    from .roster import Agent

SUMMARY_BYTES = 16_000


def report_on(
    book: Book, home: Home, agent: "Agent", state: State, words: str, lineage: str
) -> str:
    """Its words are quoted line by line, so that they cannot pass for a record."""
    lines = [heading(agent, state), f"fumehood's record: {record_of(book, home, lineage)}"]
    if words:
        text = clipped(words.encode(), SUMMARY_BYTES).decode(errors="replace")
        lines += ["Its own summary, which is only a claim:" if state is State.DONE else "Why:"]
        lines += [f"> {line}" for line in text.splitlines()]
    return "\n".join(lines)


def heading(agent: "Agent", state: State) -> str:
    return f"[Subagent {agent.id} ({shortened(agent.goal, 80)}): {state}]"


def record_of(book: Book, home: Home, lineage: str) -> str:
    """Of all that a loop and those below it have done so far."""
    calls, history, changed = entries(book, lineage), home.history, dict[str, None]()
    unapplied = dict[str, None]()
    for call in filter(may_have_landed, calls):
        if not history.has(call.id):
            unapplied |= dict.fromkeys(call.result["paths"] if call.result else ())
        elif not (checkpoint := history.find(home.workspace, call.id)).undone:
            changes = history.load(checkpoint.stage).manifest.changes
            changed |= {c.path: None for c in changes if not is_folder(c.after or c.before)}
    results = [call.result for call in calls if call.result]
    failed = sum(bool(result["status"]) or result["outcome"] != "applied" for result in results)
    hosts = dict.fromkeys(host for result in results for host in result["hosts"])
    denials = dict.fromkeys(denial for result in results for denial in result["denials"])
    paths = sorted(changed, key=lambda path: path.startswith(".git/"))
    parts = [
        count(len(calls), "call") + f", of which {failed:,} did not succeed" * bool(failed),
        f"changed {listed(paths, 30)}" if changed else "changed no file",
        f"changes to {listed(unapplied, 10)} were not applied" * bool(unapplied),
        f"reached {listed(hosts, 10)}" * bool(hosts),
        f"denied: {listed(denials, 5).rstrip('.')}" * bool(denials),
    ]
    return "; ".join(filter(None, parts)) + "."
