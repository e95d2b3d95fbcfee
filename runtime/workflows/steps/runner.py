"""Runs one step from start to record: its gate, its retries and its `until` loop."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fumehood.approvals import Item, State as Status
from fumehood.policy import Action, Subject, Verdict
from fumehood.runtime.agent.gates import gate_for, is_hidden_from
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Principal
from fumehood.runtime.gate.call import longest_wait
from fumehood.runtime.gate.proposal import Proposal, put
from fumehood.runtime.result import Denial, Outcome, count, listed
from fumehood.runtime.state.diffs import Line, lines_of

from ..definition.expressions import as_text
from ..definition.schema import MAX_COMMAND, Step
from ..record import Record, influence_of, merged
from ..run_state import Unit
from ..view import approval_label
from .command import CommandStep, unrepeated
from .context import StepContext
from .values import check_values

_LONGEST_BACKOFF = 3600


def gate_of(ctx: StepContext, variables: Mapping[str, str] | None = None) -> Gate:
    """The gate for the run's chain, the step's skill and the subjects that influence the step."""
    gate, step = ctx.shared.gate, ctx.unit.step
    gate, skill = gate.derive(own_influence=True), gate.skill
    if step and step.skill:
        named = ctx.shared.skill(step.skill)
        if is_hidden_from(gate, named):
            raise FumehoodError(f"the files of {step.skill} may not be read here", Outcome.REFUSED)
        skill = skill if skill and skill.folder == named.folder else named
    if skill:
        gate = gate_for(gate, [skill], variables)
    else:
        gate = gate.derive(Principal(None, (), (), variables or {}))
    gate.influence(Subject(*fields) for fields in (*ctx.unit.influence, *ctx.progress.influence))
    return gate


def approval(ctx: StepContext, proposal: Proposal, source: str = "") -> Record:
    """Asks under the current local policy, which may be stricter than where it was first asked.

    A second approver has not seen the run start, and so also gets its inputs and `source`.
    """
    gate = gate_of(ctx)
    decision = gate.policies.current().decide(gate.chain(), Action.TOOL, "approve")
    if decision.verdict is Verdict.DENY:
        denial = Denial.of(decision)
        return Record.failed(f"{denial.sentence} {denial.rule}", Outcome.REFUSED)
    terms = decision.terms
    question = ctx.question(ctx.progress.leave) if ctx.progress.leave else None
    if question is None or terms.other_approver > question.needs_other_approver:
        if question:
            gate.asker.service.withdraw(question.id, "the policy now wants another approver")
        items = [
            replace(
                item,
                other_approver=terms.other_approver,
                open_seconds=min(item.open_seconds or longest_wait(), terms.expires),
            )
            for item in proposal.items
        ]
        if terms.other_approver:
            proposal = replace(proposal, lines=[*proposal.lines, *_run_lines(ctx, source)])
        key = f"{ctx.key} other" if terms.other_approver else ctx.key
        question = put(gate, replace(proposal, items=items, key=key, content={"run": ctx.spec.id}))
        ctx.save_append("asked", question.id, leave=question.id)
    question = ctx.answered(question)
    if question.state is Status.ALLOWED:
        return Record("done", status=0, output=question.answered_by)
    why = f"question {question.id} was {question.state}"
    return Record.failed(f'{why}: "{question.why}"' if question.why else why, Outcome.REFUSED)


def _run_lines(ctx: StepContext, source: str) -> Iterator[Line]:
    for name, value in ctx.spec.inputs.items():
        yield "note", f"The input {name}: {json.dumps(value, ensure_ascii=False)}"
    if source:
        yield "note", "A yes lets this workflow go on:"
        yield from (("context", line) for line in lines_of(source))


def approve_lines(unit: Unit) -> list[Line]:
    assert unit.step
    assert unit.step.approve
    return [("", line) for line in unit.step.approve.text(unit.names).splitlines()]


class StepRunner:
    """Attempts a step until it succeeds, or has no retries or rounds left."""

    def __init__(self, ctx: StepContext, step: Step, source: str) -> None:
        self._ctx, self._step, self._source = ctx, step, source

    def run(self) -> Record:
        ctx = self._ctx
        while True:
            ctx.pause_until(ctx.progress.not_before)
            record = Record.load(ctx.progress.body) if ctx.progress.body else self._work()
            # In a loop it is the check that judges a command, and not its own status.
            goes_on = record.state == "done" or (self._step.until and record.outcome == "applied")
            if ending := self._check(record) if goes_on else self._retry(record):
                return ending

    def _names(self, **more: Record) -> dict[str, Any]:
        progress = self._ctx.progress
        before = {n: Record.load(progress.before.get(n, {"state": ""})) for n in ("last", "check")}
        own = {name: record.fields() for name, record in (before | more).items()}
        return {**self._ctx.unit.names, **own, "round": progress.round}

    def _work(self) -> Record:
        ctx, step, names = self._ctx, self._step, self._names()
        if step.run:
            return self._command(step.run, step.stdin.text(names) if step.stdin else "")
        if step.agent:
            from .agent import AgentStep

            return AgentStep(ctx, gate_of(ctx), step.agent.text(names)).run()
        lines = approve_lines(ctx.unit)
        target = f"{ctx.spec.name}/{ctx.unit.name}"
        rule = f'{ctx.spec.file}  "The workflow asks. A yes lets it go on, and grants nothing."'
        item = Item("approve", target, rule, open_seconds=step.timeout)
        label = approval_label(ctx.spec.id, ctx.unit.name)
        proposal = Proposal("approve", "asks whether to go on", label, [item], lines)
        return approval(ctx, proposal, self._source)

    def _command(self, text: str, stdin: str = "") -> Record:
        ctx, names = self._ctx, self._names()
        if ctx.spec.tools is not None and "shell" not in ctx.spec.tools:
            raise FumehoodError("this run's tools do not include shell", Outcome.REFUSED)
        values = {"INPUT_ITEM": as_text(names["item"])} if "item" in names else {}
        values |= {f"INPUT_{name.upper()}": t.text(names) for name, t in self._step.values.items()}
        joined = "".join(values.values())
        if "\0" in joined or len(joined.encode()) > MAX_COMMAND:
            message = f"`with` takes {MAX_COMMAND:,} bytes, and no NUL; use `stdin`"
            raise FumehoodError(message)
        check_values(self._step, text, values)
        gate = gate_of(ctx, values)
        record = CommandStep(ctx, gate, text, values, stdin).run()
        return replace(record, influence=influence_of(gate.influenced_chain().others))

    def _so_far(self, *records: Record) -> dict[str, Any]:
        progress = self._ctx.progress
        hosts = [*progress.reached, *(host for record in records for host in record.hosts)]
        influence = merged(progress.influence, *(record.influence for record in records))
        return {"reached": list(dict.fromkeys(hosts)), "influence": influence}

    def _again(self, record: Record, seconds: float, **changes: Any) -> Record | None:
        """None if there is another try, and otherwise the step's record."""
        ctx = self._ctx
        # With the same conversation, and with no request of it left in doubt.
        goes_on = self._step.agent and "round" not in changes and not ctx.progress.dialled
        if changes["reached"] and not (self._step.repeatable or goes_on):
            return replace(record, why=f"{record.why}; {unrepeated(listed(changes['reached']))}")
        tries = ctx.progress.tries + 1
        ctx.advance(**changes, body=None, not_before=time.time() + seconds, tries=tries)
        ctx.emit("again", f"{record.why}; again in {seconds:g} s" if seconds else record.why)
        return None

    def _retry(self, record: Record) -> Record | None:
        step, failures = self._step, self._ctx.progress.failures
        # The policy and the person would say the same again.
        is_final = record.outcome in (Outcome.REFUSED, Outcome.INVALID)
        if is_final or failures >= step.retries:
            return record
        seconds = min(step.backoff * 2**failures, max(step.backoff, _LONGEST_BACKOFF))
        return self._again(record, seconds, failures=failures + 1, **self._so_far(record))

    def _check(self, record: Record) -> Record | None:
        ctx, until = self._ctx, self._step.until
        if until is None:
            return record
        if until.condition:
            check = Record("done" if until.condition.value(self._names(last=record)) else "failed")
        else:
            if not ctx.progress.body:
                ctx.advance(body=record.plain(), **self._so_far(record))
            check = self._command(until.run or "")
        so_far, number = self._so_far(record, check), ctx.progress.round
        so_far["before"] = {"last": record.plain(), "check": check.plain()}
        record = replace(record, hosts=so_far["reached"], influence=so_far["influence"])
        if check.state == "done":
            return replace(record, state="done", why="")
        tail = check.tail or record.tail
        record = replace(record, state="failed", outcome=check.outcome, tail=tail)
        if check.outcome != "applied":
            return replace(record, why=f"its check: {check.why}")
        record = replace(record, why=f"its check has not passed in {count(number, 'round')}")
        if number == until.max:
            return record
        return self._again(record, until.delay, round=number + 1, failures=0, **so_far)
