"""Proposes a memory entry that needs approval. `enact.py` stores it once it is approved."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from fumehood.approvals import Question
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.proposed import content_of
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.gate.proposal import Proposal, propose
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from .enact import KIND, TOOL, judge_write
from .entry import GLOBAL, Author, MemoryEntry
from .revision import Revision

MAX_WAITING = 20


def author_at(gate: Gate) -> Author:
    # Whoever recalls the entry has not chosen these skills.
    chain = tuple(replace(subject, chosen=False) for subject in gate.chain().others)
    return Author(chain, tuple(s for s in gate.influences if s not in chain))


def check_room_to_ask(gate: Gate, kind: str) -> None:
    who = (kind, gate.root, gate.influenced_chain().names)
    waiting = [q for q in gate.state.queue.waiting() if (q.kind, q.workspace, q.chain) == who]
    if len(waiting) >= MAX_WAITING:
        message = f"{MAX_WAITING} such proposals are waiting already"
        raise FumehoodError(message, Outcome.REFUSED, "fumehood approvals list")


def propose_memory(gate: Gate, revision: Revision, why: str, *, reviewed: bool = False) -> Result:
    """For an entry from a review, the user's approval is enough unless a rule denies it."""
    new, old = revision.new, revision.old
    decision = judge_write(gate.policies.current(), gate.influenced_chain(), new.scope, reviewed)
    check_room_to_ask(gate, KIND)
    lines: list[Line] = []
    if new.influences:
        names = ", ".join(new.influences)
        lines += [("note", f"Each conversation that is told this is then influenced by {names}.")]
    if old:
        lines += [("file", f"--- memory {old.id}, {_attributes(old)}")]
    lines += [("file", f"+++ {_attributes(new)}")]
    lines += _lines("removed", "-", old) if old else []
    lines += _lines("added", "+", new)
    content = {
        "draft": asdict(revision.draft),
        "author": new.author.plain(),
        "over": old and [old.id, old.version],
        "reviewed": reviewed,
    }
    item = replace(item_of(decision), rule=f'built-in  "{why}"')
    label = "the review after a task" if reviewed else TOOL
    return propose(gate, Proposal(KIND, "wants to remember this", label, [item], lines, content))


def questions_about(state: State, versions: Sequence[MemoryEntry]) -> list[Question]:
    """The questions that showed any of these texts: proposals, and those from an `ask` rule."""
    ids, texts = {entry.id for entry in versions}, {entry.text for entry in versions}

    def is_proposed(draft: dict[str, str]) -> bool:
        return draft["replaces"] in ids or draft["text"] in texts

    def is_shown(content: str) -> bool:  # A line of attributes may come first.
        return content in texts or content.partition("\n")[2] in texts

    proposals = (q for q in state.queue.of_kind(KIND) if is_proposed(content_of(q)["draft"]))
    calls = (q for q in state.queue.of_kind("call") if q.command.startswith(f"{TOOL} in "))
    return [*proposals, *(q for q in calls if is_shown(q.context["content"]))]


def _attributes(entry: MemoryEntry) -> str:
    scope = "every workspace" if entry.scope == GLOBAL else entry.scope
    return f"{entry.tier} of {scope}, {entry.lifetime}, by {entry.byline}"


def _lines(role: str, sign: str, entry: MemoryEntry) -> list[Line]:
    topic = [f"topic: {entry.topic}"] if entry.topic else []
    return [(role, f"{sign}{line}") for line in (*topic, *entry.text.split("\n"))]
