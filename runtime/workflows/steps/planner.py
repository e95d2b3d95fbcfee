"""The planner: the model drafts or revises a workflow, and a person approves all of it.

Guarantees: the model has no tools here; and no draft runs before a yes to a question that showed
its whole text.
"""

import difflib
import re
from contextlib import closing
from dataclasses import replace
from functools import partial

from fumehood.approvals import Item
from fumehood.runtime.agent.gates import menu_for
from fumehood.runtime.agent.messages import Message
from fumehood.runtime.agent.providers.fallback import Fallback, connect_all
from fumehood.runtime.agent.stop import StopCause, StopError, StoppableProvider, StopToken
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.conversations.settings import Options, profile_for
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.answerer import Relay
from fumehood.runtime.gate.judging.model_access import ModelAccess
from fumehood.runtime.gate.proposal import Proposal
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.state.diffs import Line, lines_of

from ..definition.parsing import parse
from ..record import Record
from ..run_state import RunState, StepGraph
from .context import OUT_OF_TIME, StepContext
from .runner import approval, gate_of

MAX_DRAFTS = 4
_FENCED = re.compile(r"^```[a-z]*[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE)
_SYSTEM = """\
You write a workflow for fumehood. Answer with the whole workflow in one ```yaml block.
A person will read it and decide whether it runs, so keep it short and plain.

name: nightly
steps:
  - {id: test, run: pytest -q, retries: 2, timeout: 10m}
  - {id: ok, needs: [test], approve: "Write the release notes?"}
  - {id: notes, needs: [ok], agent: "Summarise the changes in NOTES.md"}

A step has an `id` and exactly one of: `run` (a bash line, in a sandbox in the workspace), `agent`
(a task for a model that has a shell and file tools) and `approve` (a question for the person).
Steps run side by side unless `needs` orders them. A step fails if its command does. Further keys:
  skill: NAME           act as that skill; its folder is $SKILL_DIR
  if: EXPRESSION        as in steps.test.status == 0; otherwise the step is skipped
  each: EXPRESSION      once for each $INPUT_ITEM of a list, as in lines(steps.find.output)
  with: {name: "${{ steps.ID.output }}"}    sets $INPUT_NAME. Never put ${{ }} in `run`.
  until: {run: CHECK, max: 3}               repeat the step until that command succeeds
  may_fail: true        later steps run even if it fails
  repeatable: true      it may be run again after it has used the network
The text of `agent` and `approve` may hold ${{ steps.ID.output }} of a step that it needs.
"""


def _connected(ctx: StepContext, conversation: Conversation) -> Fallback:
    named: Options = {"model": ctx.spec.model, "base_url": ctx.spec.base_url}
    try:
        models = profile_for(named, None, ctx.state).models
        return connect_all(models, conversation.model_key, partial(ctx.emit, "note"))
    except FumehoodError as error:
        ctx.machine_fault(error)
        raise


def draft(ctx: StepContext, run_state: RunState) -> Record:
    gate, spec = gate_of(ctx), ctx.spec
    skills = menu_for(gate).listing(spec.goal)
    system = f"{_SYSTEM}\nThe skills:\n{skills}\n" if skills else _SYSTEM
    history: list[Message] = [ctx.state.redactor.text(_request(run_state))]

    stop_token = StopToken()
    with (
        Conversation.on_gate(gate) as conversation,
        closing(models := _connected(ctx, conversation)),
        ctx.control.stoppable(partial(stop_token.set, StopCause.SUSPEND)),
        stop_token.after(ctx.seconds(), OUT_OF_TIME),
    ):
        provider = StoppableProvider(
            models, ModelAccess(gate.asking(Relay(ctx.ask))).admit, stop_token
        )
        for _ in range(MAX_DRAFTS):
            try:
                reply = provider.reply(system, history, (), lambda _: None)
            except StopError as stop:
                raise FumehoodError(stop.ending.message, stop.ending.outcome) from None
            text = ctx.state.redactor.text(reply.text).encode(errors="replace").decode()
            source = blocks[-1] if (blocks := _FENCED.findall(text)) else text
            try:
                _check(ctx, run_state, source)
            except FumehoodError as error:
                ctx.emit("again", fault := str(error))
                history += [replace(reply, text=text or "…", calls=()), f"{fault}\nMend that."]
            else:
                return Record("done", output=source)
    return Record.failed(f"{MAX_DRAFTS} drafts were invalid; the last: {fault}", Outcome.INVALID)


def _finished(graph: StepGraph) -> list[str]:
    failures = graph.failures()
    return [name for name in graph.units if name not in failures]


def _request(run_state: RunState) -> str:
    parts = [f"The goal: {run_state.spec.goal}"] if run_state.spec.goal else []
    if graph := run_state.graph:
        parts.append(f"This workflow has failed. Revise it.\n```yaml\n{run_state.source}\n```")
        for name, record in graph.failures().items():
            parts.append(f"Step {name} failed: {record.why}. Its output ends:\n{record.tail}")
        if done := _finished(graph):
            parts.append(f"These are done, and will not run again: {', '.join(done)}. Keep them.")
    return "\n\n".join(parts)


def _check(ctx: StepContext, run_state: RunState, source: str) -> None:
    workflow = parse(source, "draft", ctx.shared.workspace.skill)
    try:
        workflow.filled(run_state.spec.inputs)
    except ValueError:
        raise FumehoodError("draft: every new input needs a default of its type") from None
    if graph := run_state.graph:
        if workflow == graph.workflow:
            raise FumehoodError("draft: it is the workflow that has failed")
        before = {unit.step.id: unit.step for unit, _ in graph.done.values() if unit.step}
        unfinished = graph.failures()
        for step in workflow.steps:
            if step.id in before.keys() - unfinished and not step.same_work_as(before[step.id]):
                raise FumehoodError(f"draft: step {step.id} is done; give new work a new id")


def review(ctx: StepContext, run_state: RunState) -> Record:
    source, goal = run_state.draft.output, run_state.spec.goal
    lines: list[Line] = [("note", f"The goal: {goal}")] if goal else []
    if graph := run_state.graph:
        for name, record in graph.failures().items():
            lines.append(("note", f"Step {name} failed: {record.why}"))
            if record.hosts:
                lines.append(("note", f"It had reached {listed(record.hosts)}, and may again."))
        if done := _finished(graph):
            lines.append(("note", f"Done, and not run again: {listed(done, 50)}"))
    old, new = lines_of(run_state.source), lines_of(source)
    whole = difflib.unified_diff(old, new, lineterm="", n=len(old) + len(new))
    roles = {"+": "added", "-": "removed", " ": "context"}
    lines += [(roles[line[0]], line) for line in list(whole)[3:]]
    rule = 'planner  "A yes starts these steps, and grants nothing: each passes the gate."'
    item = Item("approve", parse(source, "draft").name, rule)
    heading = "wants to go on with this revision" if graph else "wants to run this plan"
    return approval(ctx, Proposal("plan", heading, f"run {ctx.spec.id}", [item], lines))
