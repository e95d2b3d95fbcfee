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

from .toolset import Toolset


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
    own_blocked: Sequence[str] = ()
    """Those that its skills rule out. Both still hold if the skills are gone."""
    folder: str = ""
    model: str | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, gate: Gate, skills: Sequence[Skill], **more: Any) -> "LoopSpec":
        """`gate` is the new loop's gate."""
        named = [SkillRef(s.name, str(s.folder), s.source, s.chosen) for s in skills]
        own = Toolset().narrowed_by(skills)
        more = {"own_tools": own.lists[0] if own.lists else (), "own_blocked": own.blocked, **more}
        more = {"depth": gate.authority.depth, **more}
        return cls(named, gate.chain().others, **more)

    def plain(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "LoopSpec":
        plain = json.loads(text)
        skills = [SkillRef(**named) for named in plain["skills"]]
        return cls(**plain | {"skills": skills, "subjects": subjects_in(plain["subjects"])})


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


def skills_with_hooks(specs: Iterable[str], gate: Gate) -> list[Skill]:
    """Those of these stored specs. They have no loop now, so none counts as chosen."""
    named = dict.fromkeys(ref for spec in specs for ref in LoopSpec.parse(spec).skills)
    found = (_found(replace(ref, chosen=False), gate) for ref in named)
    return [skill for skill in found if skill and skill.hooks and not skill.is_agent]
