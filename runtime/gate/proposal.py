"""Proposals: questions that carry their own content, such as a memory, a skill or a schedule.

Guarantees: what is acted on is the content that was stored with the lines that were shown; no
grant ever answers one; and a yes is acted on under the workspace's lock, before the question is
closed.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from fumehood.approvals import Item, Question, State as Status, new_id
from fumehood.frozen import frozen
from fumehood.runtime.errors import explained
from fumehood.runtime.result import Result, listed
from fumehood.runtime.state.diffs import Line

from .call import Call
from .gate import Gate


@frozen
class Proposal:
    """What a proposal shows, and what a yes acts on."""

    kind: str
    wish: str
    """Ends the heading that starts with a subject's name, as in "wants to remember this"."""
    label: str
    items: Sequence[Item]
    """What a yes covers. The least `open_seconds` among them is how long it stays open."""
    lines: Sequence[Line]
    content: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON, which `content_of` gives back. The lines must show all of it that matters."""
    key: str = ""
    """If a question was put under this key and has not expired, no second one is put."""


@explained()
def put(gate: Gate, proposal: Proposal) -> Question:
    """Into the queue, for the gate's chain and those who influence it. It does not wait."""
    p, state = proposal, gate.state
    gate.policies.current()  # It says where questions are announced.
    call = Call(
        new_id(), state.redactor.text(p.label), gate.root, gate.influenced_chain(), gate.policies
    )
    same = (p.kind, p.key) if p.key else (p.kind, call.identity, gate.root, p.lines, p.content)
    fingerprint = hashlib.sha256(ascii(same).encode()).hexdigest()
    states = (Status.WAITING, Status.ALLOWED, Status.DENIED) if p.key else (Status.WAITING,)
    if twin := next(
        filter(None, (state.queue.find_duplicate(fingerprint, s) for s in states)), None
    ):
        return twin
    names = list(dict.fromkeys(subject.name for subject in gate.influences))
    remarks = [f"The conversation was influenced by {listed(names, 50)}."] if names else []
    lines = [(role, state.redactor.text(text)) for role, text in p.lines]
    question = replace(call, remarks=remarks).question(
        p.kind,
        (replace(item, grantable=False) for item in p.items),
        (),
        proposal={"wish": p.wish, "lines": lines, "content": p.content},
    )
    about = {"call": call.id, "workspace": gate.root, "chain": question.chain}
    state.audit.append("proposal", **about, question=question.id, kind=p.kind, command=call.command)
    call.put(state, question, fingerprint)
    return question


def propose(gate: Gate, proposal: Proposal) -> Result:
    """Put it, and get an answer if one can be had: `applied`, `refused`, or `held` for later."""
    asker, question = gate.asker, put(gate, proposal)
    with explained():
        return asker.service.outcome_of(asker.put(question))
