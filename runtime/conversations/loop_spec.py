"""A loop's stored specification, and the gate that is derived from it.

Guarantees: however often a loop is resumed, its chain has every subject that it began with, and
it has no more tools, folder or depth than the loop above it.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Principal
from fumehood.runtime.skills import Skill, load_skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.tools.hooks.protocol import is_among


@frozen
class SkillRef:
    """Enough of a skill to find it again."""

    name: str
    folder: str
    source: str
    chosen: bool


@frozen
class LoopSpec:
    """What a loop was started with. It is stored as JSON, by field name."""

    skills: Sequence[SkillRef] = ()
    subjects: Sequence[Subject] = ()
    depth: int = 0
    arguments: str = ""
    instruction: str = ""
    allowed: Sequence[str] | None = None
    blocked: Sequence[str] = ()
    own_tools: Sequence[str] = ()
    """The tools that a plugin's agent declares."""
    folder: str = ""
    model: str | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, gate: Gate, skills: Sequence[Skill], **more: Any) -> "LoopSpec":
        """`gate` is the new loop's gate."""
        named = [SkillRef(s.name, str(s.folder), s.source, s.chosen) for s in skills]
        more = {"depth": gate.authority.depth, "own_tools": own_tools(skills), **more}
        return cls(named, gate.chain().others, **more)

    def plain(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "LoopSpec":
        plain = json.loads(text)
        skills = [SkillRef(**named) for named in plain["skills"]]
        return cls(**plain | {"skills": skills, "subjects": subjects_in(plain["subjects"])})


def own_tools(skills: Sequence[Skill]) -> Sequence[str]:
    return skills[0].agent_tools if len(skills) == 1 else ()


def subjects_to_json(subjects: Iterable[Subject]) -> str:
    return json.dumps([asdict(subject) for subject in subjects])


def subjects_in(plain: Iterable[dict[str, Any]]) -> tuple[Subject, ...]:
    return tuple(Subject(**fields) for fields in plain)


def derive_gate(
    parent: Gate, spec: LoopSpec, skills: Sequence[Skill] | None
) -> tuple[Gate, list[Skill]]:
    """Derive a loop's gate. Without `skills`, those of the spec are looked up. The rules of one
    that is missing or replaced still apply, but it no longer counts as chosen by the user."""
    if skills is None:
        skills = [skill for named in spec.skills if (skill := _found(named, parent))]
    is_there = not skills or (len(skills) == 1 and _is_same(skills[0], parent.skill))
    gate = parent if is_there else gate_for(parent, skills)
    now = {(subject.name, subject.source): subject for subject in gate.chain().others}
    lost = (s for s in spec.subjects if (s.name, s.source) not in now)
    if gone := tuple(replace(subject, installed=False, chosen=False) for subject in lost):
        gate.influence(gone)
        gate = gate.derive(
            replace(gate.principal, others=gone) if gate.skill else Principal(others=gone)
        )
    # The history has the text of the skill as it was.
    gate.influence(s for s in spec.subjects if now.get((s.name, s.source), s).digest != s.digest)
    return gate.derive(depth=spec.depth, folder=spec.folder), list(skills)


def _is_same(skill: Skill, other: Skill | None) -> bool:
    if other is None or other.bundled_with:
        return False
    return (skill.name, skill.folder, skill.chosen) == (other.name, other.folder, other.chosen)


def _found(named: SkillRef, gate: Gate) -> Skill | None:
    home = gate.state.folder
    if gate.skill and (gate.skill.name, gate.skill.source) == (named.name, named.source):
        return replace(gate.skill, chosen=named.chosen)
    try:
        skill = skill_named(named.name, gate.root, home)
        if skill is None or skill.source != named.source:
            skill = load_skill(named.folder, gate.root, home=home)
    except FumehoodError:
        return None
    is_it = (skill.name, skill.source) == (named.name, named.source)
    return replace(skill, chosen=named.chosen) if is_it else None


@frozen
class Toolset:
    """The tools that a loop may be offered. Names are fumehood's or Claude Code's."""

    lists: tuple[Sequence[str], ...] = ()
    blocked: tuple[str, ...] = ()

    def narrowed(self, allowed: Sequence[str] | None, blocked: Sequence[str] = ()) -> "Toolset":
        lists = self.lists if allowed is None else (*self.lists, allowed)
        return Toolset(lists, (*self.blocked, *blocked))

    def __contains__(self, tool: str) -> bool:
        if tool == "service" and "shell" not in self:  # It runs any command, too.
            return False
        is_blocked = is_among(tool, self.blocked)
        return not is_blocked and all(is_among(tool, names) for names in self.lists)
