"""A step from its beginning to its record: its gate, its retries and its loop."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fumehood.approvals import Item
from fumehood.approvals import State as Status
from fumehood.policy import Action, Subject, Verdict
from fumehood.runtime.agent.gates import gate_for, is_hidden_from
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Principal
from fumehood.runtime.gate.call import longest_wait
from fumehood.runtime.gate.proposal import Proposal, put
from fumehood.runtime.result import Denial, Outcome, count, listed

from .command import Command, unrepeated
from .definition import MAX_COMMAND, Step
from .expressions import as_text
from .post import Post, withdraw
from .record import Record, influence_of, merged

_LONGEST_BACKOFF = 3600


def gate_of(post: Post, variables: Mapping[str, str] | None = None) -> Gate:
    """For the run's chain, the step's skill, and all whose words have reached the step."""
    gate, step = post.works.gate, post.unit.step
    skill = gate.skill
    if step and step.skill:
        named = post.works.skill(step.skill)
        if is_hidden_from(gate, named):
            raise FumehoodError(f"the files of {step.skill} may not be read here", Outcome.REFUSED)
        skill = skill if skill and skill.folder == named.folder else named
    gate = (
        gate_for(gate, [skill], variables)
        if skill
        else gate.derive(Principal(None, (), (), variables or {}))
    )
    gate = gate.derive(own_influence=True)
    gate.influence(Subject(*fields) for fields in (*post.unit.influence, *post.progress.influence))
    return gate


def approval(post: Post, proposal: Proposal) -> Record:
    """The policy is that of now and here, which may be stricter than where the question was put."""
    gate = gate_of(post)
    decision = gate.policies.current().decide(gate.chain(), Action.TOOL, "approve")
    if decision.verdict is Verdict.DENY:
        denial = Denial.of(decision)
        return Record.failed(f"{denial.sentence} {denial.rule}", Outcome.REFUSED)
    terms = decision.terms
    question = post.question(post.progress.leave) if post.progress.leave else None
    if question is None or terms.other_approver > question.needs_other_approver:
        if question:
            withdraw(gate.asker.service, question.id, "the policy now wants another approver")
        items = [
            replace(
                item,
                other_approver=terms.other_approver,
                open_seconds=min(item.open_seconds or longest_wait(), terms.expires),
            )
            for item in proposal.items
        ]
        key = post.key + " other" * terms.other_approver
        question = put(
            gate, replace(proposal, items=items, key=key, content={"run": post.order.id})
        )
        post.note_more("asked", question.id, leave=question.id)
    question = post.answered(question)
    if question.state is Status.ALLOWED:
        return Record("done", status=0, output=question.answered_by)
    why = f"question {question.id} was {question.state}" + f': "{question.why}"' * bool(
        question.why
    )
    return Record.failed(why, Outcome.REFUSED)


class Tries:
    def __init__(self, post: Post, step: Step) -> None:
        self._post, self._step = post, step

    def run(self) -> Record:
        post = self._post
        while True:
            post.rest_until(post.progress.not_before)
            record = Record(**post.progress.body) if post.progress.body else self._work()
            # In a loop it is the check that judges a command, and not its own status.
            goes_on = record.state == "done" or (self._step.until and record.outcome == "applied")
            if ending := self._check(record) if goes_on else self._retry(record):
                return ending

    def _names(self, **more: Record) -> dict[str, Any]:
        progress = self._post.progress
        before = {n: Record(**progress.before.get(n, {"state": ""})) for n in ("last", "check")}
        own = {name: record.fields() for name, record in (before | more).items()}
        return {**self._post.unit.names, **own, "round": progress.round}

    def _work(self) -> Record:
        post, step, names = self._post, self._step, self._names()
        if step.run:
            return self._command(step.run, step.stdin.text(names) if step.stdin else "")
        if step.agent:
            from .talk import Talk

            return Talk(post, gate_of(post), step.agent.text(names)).run()
        assert step.approve
        lines = [("", line) for line in step.approve.text(names).splitlines()]
        target = f"{post.order.name}/{post.unit.name}"
        rule = f'{post.order.file}  "The workflow asks. A yes lets it go on, and grants nothing."'
        item = Item("approve", target, rule, open_seconds=step.timeout)
        label = f"step {post.unit.name} of run {post.order.id}"
        return approval(post, Proposal("approve", "asks whether to go on", label, [item], lines))

    def _command(self, text: str, stdin: str = "") -> Record:
        post, names = self._post, self._names()
        if post.order.tools is not None and "shell" not in post.order.tools:
            raise FumehoodError("this run's tools do not include shell", Outcome.REFUSED)
        values = {"INPUT_ITEM": as_text(names["item"])} if "item" in names else {}
        values |= {f"INPUT_{name.upper()}": t.text(names) for name, t in self._step.values.items()}
        joined = "".join(values.values())
        if "\0" in joined or len(joined.encode()) > MAX_COMMAND:
            message = f"`with` takes {MAX_COMMAND:,} bytes, and no NUL; use `stdin`"
            raise FumehoodError(message)
        gate = gate_of(post, values)
        record = Command(post, gate, text, values, stdin).run()
        return replace(record, influence=influence_of(gate.influenced_chain().others))

    def _so_far(self, *records: Record) -> dict[str, Any]:
        progress = self._post.progress
        hosts = [*progress.reached, *(host for record in records for host in record.hosts)]
        influence = merged(progress.influence, *(record.influence for record in records))
        return {"reached": list(dict.fromkeys(hosts)), "influence": influence}

    def _again(self, record: Record, seconds: float, **changes: Any) -> Record | None:
        """None if there is another try, and otherwise the step's record."""
        post = self._post
        # With the same conversation, and with no request of it left in doubt.
        goes_on = self._step.agent and "round" not in changes and not post.progress.dialled
        if changes["reached"] and not (self._step.repeatable or goes_on):
            return replace(record, why=f"{record.why}; {unrepeated(listed(changes['reached']))}")
        post.advance(
            **changes, body=None, not_before=time.time() + seconds, tries=post.progress.tries + 1
        )
        post.tell("again", record.why + f"; again in {seconds:g} s" * bool(seconds))
        return None

    def _retry(self, record: Record) -> Record | None:
        step, failures = self._step, self._post.progress.failures
        # The policy and the person would say the same again.
        is_final = record.outcome in (Outcome.REFUSED, Outcome.INVALID)
        if is_final or failures >= step.retries:
            return record
        seconds = min(step.backoff * 2**failures, max(step.backoff, _LONGEST_BACKOFF))
        return self._again(record, seconds, failures=failures + 1, **self._so_far(record))

    def _check(self, record: Record) -> Record | None:
        post, until = self._post, self._step.until
        if until is None:
            return record
        if until.condition:
            check = Record("done" if until.condition.value(self._names(last=record)) else "failed")
        else:
            if not post.progress.body:
                post.advance(body=record.plain(), **self._so_far(record))
            check = self._command(until.run or "")
        so_far, number = self._so_far(record, check), post.progress.round
        before = {"last": record.plain(), "check": check.plain()}
        record = replace(record, hosts=so_far["reached"], influence=so_far["influence"])
        if check.state == "done":
            return replace(record, state="done", why="")
        record = replace(
            record, state="failed", outcome=check.outcome, tail=check.tail or record.tail
        )
        if check.outcome != "applied":
            return replace(record, why=f"its check: {check.why}")
        record = replace(record, why=f"its check has not passed in {count(number, 'round')}")
        if number == until.max:
            return record
        return self._again(
            record, until.delay, round=number + 1, failures=0, before=before, **so_far
        )
