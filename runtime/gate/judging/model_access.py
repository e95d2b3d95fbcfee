"""Judging where a conversation is sent. These requests leave from this process, not a sandbox.

Guarantees: each request is judged by the policy as it is then, and is in the audit log before it
is sent; the log gets none of its text; and no chain that the team has not approved sends one.
"""

import json
from dataclasses import field, replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from fumehood.approvals import Item, Scope, Shape, new_id
from fumehood.frozen import frozen
from fumehood.policy import Action, Basis, Chain, Decision, Verdict
from fumehood.policy.binding import without_unnamed_pages
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Denial, Outcome, Result
from fumehood.sandbox import host_and_port

from ..call import Call
from .approved import unapproved
from .judge import item_of

if TYPE_CHECKING:
    from ..gate import Gate


class ModelRefusedError(FumehoodError):
    """Nothing was sent to this model."""

    def __init__(self, refusal: Result) -> None:
        super().__init__(refusal.message, Outcome.REFUSED)
        self._refusal = refusal

    @property
    def result(self) -> Result:
        return self._refusal


@frozen
class ModelAccess:
    """Admits one loop's requests to its models."""

    gate: "Gate"
    conversation: str = ""
    allowed: set[Item] = field(default_factory=set)
    """What got a yes. That holds while the conversation is open, for all its loops."""

    @explained()
    def admit(self, model: str, base_url: str, size: int) -> None:
        """Raises `ModelRefusedError`, unless `size` bytes may now be sent to this server."""
        gate, url = self.gate, urlsplit(base_url)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        policy, chain = gate.policies.current(), gate.chain()
        influenced = without_unnamed_pages(policy.files, gate.influenced_chain(chain))
        decision = policy.decide(influenced, Action.MODEL, host_and_port(host, port, (443,)))
        facts: dict[str, object] = {"workspace": gate.root, "chain": chain.names}
        facts |= {"conversation": self.conversation} if self.conversation else {}
        denials = unapproved(policy, chain)
        if decision.verdict is Verdict.DENY:
            denials.append(Denial.of(decision, _fix(decision)))
        for denial in denials:
            about = {"action": denial.action, "target": denial.target, "rule": denial.rule}
            gate.state.audit.append("blocked", **facts, **about)
            hints = (("rule", denial.rule), ("fix", denial.fix))
            message = f"{denial.sentence} Nothing was sent."
            raise ModelRefusedError(Result(outcome=Outcome.REFUSED, message=message, hints=hints))
        if decision.verdict is Verdict.ASK:
            self._ask(influenced, item_of(decision))
        gate.state.audit.append(
            "model",
            **facts,
            digests=[subject.digest for subject in chain.others],
            model=gate.state.redactor.text(model),
            host=host,
            port=port,
            bytes=size,
            verdict=str(decision.verdict),
            rule=decision.origin,
            policy=policy.digest,
        )

    def _ask(self, chain: Chain, item: Item) -> None:
        if item in self.allowed:
            return
        gate, label = self.gate, f"send this conversation to {item.target}"
        remarks = (*gate.remarks, "The server gets the task, and all that the model reads.")
        call = Call(new_id(), label, gate.root, chain, gate.policies, remarks=remarks)
        if not call.ungranted(gate.state, [item]):  # Not kept, since a grant can end.
            return
        asks = {item: Scope(item.action, Shape.EXACT, item.target)}
        if unanswered := gate.asker.request_approval(call, "request", asks):
            refusal = gate.asker.service.outcome_of(unanswered)
            message = f"sending the conversation to {item.target}: {refusal.message}"
            raise ModelRefusedError(replace(refusal, message=message))
        self.allowed.add(item)


def _fix(decision: Decision) -> str:
    if decision.basis is not Basis.LOCK:
        changer = "ask your administrator to " if decision.by_team else ""
        return f"use another model, or {changer}change that rule"
    rule = f"- {{who: agent, allow: {{model: [{json.dumps(decision.target)}]}}}}"
    return f"use a model that the team allows, or ask your administrator to add: {rule}"
