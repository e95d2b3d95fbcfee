"""A schedule that the model asks for.

Guarantees: it is always a question, which shows all that would be stored; and it keeps the chain,
depth, influence and policy files of the conversation that proposed it.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import replace

from fumehood.runtime.agent.tool_provider import ToolContext
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.gate.proposal import Proposal, propose
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.state.diffs import Line, lines_of
from fumehood.runtime.state.policies import given_as_text
from fumehood.runtime.tools.memory.proposing import check_room_to_ask
from fumehood.runtime.workflows.record import influence_of
from fumehood.runtime.workflows.run_spec import RunSpec, SkillRef, spec_for
from fumehood.runtime.workflows.store import RunStore

from .arguments import TOOL, Arguments
from .enact import decided
from .entry import checked_name, entry_for, source_of, tools_for
from .table import ScheduleTable
from .timing import Timing

KIND = "schedule"
_RULE = 'built-in  "It would run again and again, with nobody watching, until you remove it."'


def propose_schedule(context: ToolContext, asked: Arguments) -> Result:
    gate = context.gate
    decision = decided(gate.policies.current(), gate.influenced_chain())
    check_room_to_ask(gate, KIND)
    name = checked_name(asked.name)
    timing = Timing.of(asked.cron, asked.every, asked.zone, time.time())
    source = source_of(name, asked.workflow, asked.command, asked.task, None)
    spec = _spec(context, name, gate.state.redactor.text(source))
    tools = tools_for(spec, asked.tools, context.has_tool)
    entry = entry_for(name, timing, spec, gate.chain().names, tools, asked.missed, asked.overlap)
    with RunStore(gate.state.folder) as store:
        ScheduleTable(store).check_room(name)
    lines: list[Line] = [("", f"{label:<9} {text}") for label, text in entry.facts()]
    lines += [("added", f"+{line}") for line in lines_of(spec.source)]
    item = replace(item_of(decision), action=KIND, target=f"{name}, {timing}", rule=_RULE)
    heading = "wants to add a schedule"
    return propose(gate, Proposal(KIND, heading, f"{TOOL} {name}", [item], lines, entry.plain()))


def _spec(context: ToolContext, name: str, source: str) -> RunSpec:
    gate = context.gate
    skills, chain = list(_skills_of(gate)), gate.chain()
    subjects = {subject.name for skill in skills for subject in skill.subjects}
    if gate.authority.folder or not subjects.issuperset(subject.name for subject in chain.others):
        message = "a schedule cannot keep the bounds that this agent works in"
        raise FumehoodError(message, Outcome.REFUSED, "leave it to the conversation above")
    chosen = {subject.name for subject in chain.others if subject.chosen}
    given = given_as_text(gate.policies.given)
    choice = gate.backends.choice
    # A run spec has no field for a key's name, and the usual key must not go to another server.
    endpoint = next((e for e in context.models if e.key is None), None)
    return spec_for(
        source,
        f"schedule {name}",
        workspace=gate.root,
        home=gate.state.folder,
        skills=[SkillRef.to(replace(s, chosen=s.subject.name in chosen)) for s in skills],
        influence=influence_of(gate.influences),
        depth=chain.depth,
        backend=choice.backend if choice.backend == "docker" else None,
        image=choice.image,
        model=endpoint and (endpoint.model or os.environ.get("FUMEHOOD_MODEL") or None),
        base_url=endpoint and endpoint.base_url,
    ).model_copy(update={"given": given})


def _skills_of(gate: Gate) -> Iterator[Skill]:
    for principal in gate.authority.principals:
        if skill := principal.latest.skill:
            yield from (replace(skill, bundled_with=()), *skill.bundled_with)
