"""The menu of skills under `lock: [skills]`. No other skill's name or description is in it."""

from contextlib import suppress

from fumehood.policy import Chain, Policy
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills import list_skills
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.skills.index import SkillIndex
from fumehood.runtime.skills.skill import PLUGIN, subject_name


def approved_of(menu: SkillIndex, gate: Gate, policy: Policy) -> SkillIndex:
    """Only what some file pins by name is loaded and hashed, and a plugin only once."""
    root, state = gate.root, gate.state.folder
    entries = [e for e in list_skills(root, home=state) if e.name in menu and not e.shadowed_by]
    owners = {e.name: PLUGIN + e.plugin if e.plugin else e.name for e in entries}
    approved = set()
    for owner in set(owners.values()):
        if any(subject_name(owner) in file.pins for file in policy.files):
            with suppress(FumehoodError):  # What cannot be loaded cannot be shown to fit its pin.
                skill = skill_named(owner, root, state)
                if skill and skill.name == owner and not policy.unapproved(Chain(skill.subjects)):
                    approved.add(owner)
    return SkillIndex({e.name: e.description for e in entries if owners[e.name] in approved})
