"""A memory that waits for a yes.

Guarantees: a yes stores the text that was shown, over the version that was shown and no other,
if the policy still permits it. The entry keeps its author's influence.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

from fumehood.approvals import Question
from fumehood.policy import Action, Chain, Decision, Policy, Verdict
from fumehood.policy.verdict import Basis
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.proposed import content_of, unless_denied
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.gate.proposal import Proposal, propose
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State

from .entry import GLOBAL, Author, Draft, MemoryEntry
from .revision import Revision, revision_of
from .store import Store

KIND, TOOL = "memory", "remember"
MAX_WAITING = 20


def author_at(gate: Gate) -> Author:
    # Whoever recalls it has not chosen them.
    chain = tuple(replace(subject, chosen=False) for subject in gate.chain().others)
    return Author(chain, tuple(s for s in gate.influences if s not in chain))


def check_room_to_ask(gate: Gate, kind: str) -> None:
    who = (kind, gate.root, gate.influenced_chain().names)
    if (
        sum((q.kind, q.workspace, q.chain) == who for q in gate.state.queue.waiting())
        >= MAX_WAITING
    ):
        message = f"{MAX_WAITING} such proposals are waiting already"
        raise FumehoodError(message, Outcome.REFUSED, "fumehood approvals list")


def propose_memory(gate: Gate, revision: Revision, why: str, *, reviewed: bool = False) -> Result:
    """For what a review found, the person's yes is enough unless a rule forbids it."""
    new, old = revision.new, revision.old
    decision = _judged(gate.policies.current(), gate.influenced_chain(), new.scope, reviewed)
    check_room_to_ask(gate, KIND)
    lines: list[Line] = []
    if new.influences:
        names = ", ".join(new.influences)
        lines += [("note", f"Each conversation that is told this is then influenced by {names}.")]
    if old:
        lines += [("file", f"--- memory {old.id}, {_terms(old)}")]
    lines += [("file", f"+++ {_terms(new)}")]
    lines += _lines("removed", "-", old) if old else []
    lines += _lines("added", "+", new)
    content = {
        "draft": asdict(revision.draft),
        "author": new._author.plain(),
        "over": old and [old.id, old.version],
        "reviewed": reviewed,
    }
    item = replace(item_of(decision), rule=f'built-in  "{why}"')
    label = "the review after a task" if reviewed else TOOL
    return propose(gate, Proposal(KIND, "wants to remember this", label, [item], lines, content))


def enact(state: State, question: Question) -> str:
    content, call = content_of(question), Call.behind(question, state)
    draft = Draft(**content["draft"])
    with closing(Store(state.folder, question.workspace)) as store, store.writing():
        if (entry := store.stored_by(question.id)) is None:
            _judged(call.policies.current(), call.chain, draft.scope, content["reviewed"])
            there = store.keyed(draft.scope, draft.key)
            there = (
                next(reversed(store.versions(draft.replaces)), None) if draft.replaces else there
            )
            if (there and [there.id, there.version]) != content["over"]:
                raise FumehoodError("the memory has changed since this was shown", Outcome.REFUSED)
            try:
                revision = revision_of(store, draft, Author.of(content["author"]))
            except FumehoodError as error:  # It stays open, for when room has been made.
                raise FumehoodError(str(error), fix=error.fix) from None
            entry = revision.store_in(store, question.id)
    return stored(entry)


def questions_about(state: State, versions: Sequence[MemoryEntry]) -> list[Question]:
    """Those that showed the text of any of these: proposals, and those of a rule's `ask`."""
    ids, texts = {entry.id for entry in versions}, {entry.text for entry in versions}

    def is_proposed(draft: dict[str, str]) -> bool:
        return draft["replaces"] in ids or draft["text"] in texts

    def is_shown(content: str) -> bool:  # A line of terms may come first.
        return content in texts or content.partition("\n")[2] in texts

    proposals = (q for q in state.queue.of_kind(KIND) if is_proposed(content_of(q)["draft"]))
    calls = (q for q in state.queue.of_kind("call") if q.command.startswith(f"{TOOL} in "))
    return [*proposals, *(q for q in calls if is_shown(q.context["content"]))]


def stored(entry: MemoryEntry) -> str:
    earlier = f", superseding version {entry.version - 1}" * (entry.version > 1)
    return f"remembered as {entry.id} in the {entry.tier} of {entry.scope}{earlier}."


def _judged(policy: Policy, chain: Chain, scope: str, reviewed: bool) -> Decision:
    decision = policy.decide(chain, Action.MEMORY, f"write:{scope}")
    tool = policy.decide(chain, Action.TOOL, TOOL)
    binding = [tool] if reviewed and decision.basis is Basis.DEFAULT else [decision, tool]
    for bound in binding:
        unless_denied(bound)
    # One subject's default must not hide the terms of another's `ask`.
    alone = (replace(chain, others=some) for some in ((), *zip(chain.others)))
    each = [policy.decide(one, Action.MEMORY, decision.target) for one in alone]
    return replace(decision, verdict=Verdict.ASK).on_terms_of([*each, tool])


def _terms(entry: MemoryEntry) -> str:
    scope = "every workspace" if entry.scope == GLOBAL else entry.scope
    return f"{entry.tier} of {scope}, {entry.lifetime}, by {entry.byline}"


def _lines(role: str, sign: str, entry: MemoryEntry) -> list[Line]:
    topic = [f"topic: {entry.topic}"] * bool(entry.topic)
    return [(role, f"{sign}{line}") for line in (*topic, *entry.text.split("\n"))]
