"""Stores a proposed memory entry once it is approved.

Guarantees: an approval stores the text that was shown, over the version that was shown and no
other, if the policy still permits it. The entry keeps its author's influence.
"""

from contextlib import closing
from dataclasses import replace

from fumehood.approvals import Question
from fumehood.policy import Action, Chain, Decision, Policy, Verdict
from fumehood.policy.verdict import Basis
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.proposed import content_of, unless_denied
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

from .entry import Author, Draft, MemoryEntry
from .revision import revision_of
from .store import Store

KIND, TOOL = "memory", "remember"


def enact(state: State, question: Question) -> str:
    content, call = content_of(question), Call.behind(question, state)
    draft = Draft(**content["draft"])
    with closing(Store(state.folder, question.workspace)) as store, store.writing():
        if (entry := store.stored_by(question.id)) is None:
            judge_write(call.policies.current(), call.chain, draft.scope, content["reviewed"])
            current = store.keyed(draft.scope, draft.key)
            if draft.replaces:
                current = next(reversed(store.versions(draft.replaces)), None)
            if (current and [current.id, current.version]) != content["over"]:
                raise FumehoodError("the memory has changed since this was shown", Outcome.REFUSED)
            try:
                revision = revision_of(store, draft, Author.of(content["author"]))
            except FumehoodError as error:  # The question stays open until there is room.
                raise FumehoodError(str(error), fix=error.fix) from None
            entry = revision.store_in(store, question.id)
    return stored_message(entry)


def stored_message(entry: MemoryEntry) -> str:
    earlier = f", superseding version {entry.version - 1}" if entry.version > 1 else ""
    return f"remembered as {entry.id} in the {entry.tier} of {entry.scope}{earlier}."


def judge_write(policy: Policy, chain: Chain, scope: str, reviewed: bool) -> Decision:
    decision = policy.decide(chain, Action.MEMORY, f"write:{scope}")
    tool = policy.decide(chain, Action.TOOL, TOOL)
    binding = [tool] if reviewed and decision.basis is Basis.DEFAULT else [decision, tool]
    for bound in binding:
        unless_denied(bound)
    # One subject's default must not hide the terms of another's `ask`.
    alone = (replace(chain, others=some) for some in ((), *zip(chain.others)))
    each = [policy.decide(one, Action.MEMORY, decision.target) for one in alone]
    return replace(decision, verdict=Verdict.ASK).on_terms_of([*each, tool])
