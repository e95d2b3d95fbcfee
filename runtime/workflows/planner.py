"""The planner: the model drafts a workflow, or mends one, and a person says yes to all of it.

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
from fumehood.runtime.agent.halt import Cause, Halt
from fumehood.runtime.agent.messages import Message
from fumehood.runtime.agent.progress import StopError
from fumehood.runtime.agent.providers.provider import Provider, connect_all
from fumehood.runtime.agent.replies import Haltable
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.conversations.settings import Options, profile_for
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.proposal import Proposal
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.state.diffs import Line, lines_of

from .board import Board
from .course import Course
from .parsing import parse
from .post import OUT_OF_TIME, Post
from .record import Record
from .tries import approval, gate_of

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


def _connected(post: Post, conversation: Conversation) -> Provider:
    named: Options = {"model": post.order.model, "base_url": post.order.base_url}
    try:
        models = profile_for(named, None, post.state).models
        return connect_all(models, conversation._model_key, partial(post.tell, "note"))
    except FumehoodError as error:
        post.troubled(error)
        raise


def draft(post: Post, course: Course) -> Record:
    gate, order = gate_of(post), post.order
    skills = menu_for(gate).listing(order.goal)
    system = _SYSTEM + f"\nThe skills:\n{skills}\n" * bool(skills)
    history: list[Message] = [post.state.redactor.text(_request(course))]

    halt = Halt()
    with (
        Conversation._on(gate) as conversation,
        closing(provider := _connected(post, conversation)),
        post.pace.stoppable(partial(halt.set, Cause.SUSPEND)),
        halt.after(post.seconds(), OUT_OF_TIME),
    ):
        for _ in range(MAX_DRAFTS):
            try:
                reply = Haltable(provider, halt).reply(system, history, (), len)
            except StopError as stop:
                raise FumehoodError(stop.ending.message, stop.ending.outcome) from None
            text = post.state.redactor.text(reply.text).encode(errors="replace").decode()
            source = blocks[-1] if (blocks := _FENCED.findall(text)) else text
            try:
                _check(post, course, source)
            except FumehoodError as error:
                post.tell("again", fault := str(error))
                history += [replace(reply, text=text or "…", calls=()), f"{fault}\nMend that."]
            else:
                return Record("done", output=source)
    return Record.failed(f"{MAX_DRAFTS} drafts were invalid; the last: {fault}", Outcome.INVALID)


def _finished(board: Board) -> list[str]:
    failures = board.failures()
    return [name for name in board.units if name not in failures]


def _request(course: Course) -> str:
    parts = [f"The goal: {course.order.goal}"] * bool(course.order.goal)
    if board := course.board:
        parts.append(f"This workflow has failed. Revise it.\n```yaml\n{course.source}\n```")
        for name, record in board.failures().items():
            parts.append(f"Step {name} failed: {record.why}. Its output ends:\n{record.tail}")
        if done := _finished(board):
            parts.append(f"These are done, and will not run again: {', '.join(done)}. Keep them.")
    return "\n\n".join(parts)


def _check(post: Post, course: Course, source: str) -> None:
    workflow = parse(source, "draft", post.works.place.skill)
    try:
        workflow.filled(course.order.inputs)
    except ValueError:
        raise FumehoodError("draft: every new input needs a default of its type") from None
    if board := course.board:
        if workflow == board.workflow:
            raise FumehoodError("draft: it is the workflow that has failed")
        before = {unit.step.id: unit.step for unit, _ in board.done.values() if unit.step}
        unfinished = board.failures()
        for step in workflow.steps:
            if step.id in before.keys() - unfinished and not step.does_as(before[step.id]):
                raise FumehoodError(f"draft: step {step.id} is done; give new work a new id")


def review(post: Post, course: Course) -> Record:
    source, goal = course.draft.output, course.order.goal
    lines: list[Line] = [("note", f"The goal: {goal}")] * bool(goal)
    if board := course.board:
        for name, record in board.failures().items():
            lines.append(("note", f"Step {name} failed: {record.why}"))
            if record.hosts:
                lines.append(("note", f"It had reached {listed(record.hosts)}, and may again."))
        if done := _finished(board):
            lines.append(("note", f"Done, and not run again: {listed(done, 50)}"))
    old, new = lines_of(course.source), lines_of(source)
    whole = difflib.unified_diff(old, new, lineterm="", n=len(old) + len(new))
    roles = {"+": "added", "-": "removed", " ": "context"}
    lines += [(roles[line[0]], line) for line in list(whole)[3:]]
    rule = 'planner  "A yes starts these steps, and grants nothing: each passes the gate."'
    item = Item("approve", parse(source, "draft").name, rule)
    wish = "wants to go on with this revision" if board else "wants to run this plan"
    return approval(post, Proposal("plan", wish, f"run {post.order.id}", [item], lines))
