"""Whether a skill or a plugin may start, by its author's restrictions, installed or not."""

import re
from collections.abc import Sequence

from fumehood.approvals import Item
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Result, listed
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.fields.tool_rules import path_fits
from fumehood.runtime.skills.plugins.hook import front_matter_hooks
from fumehood.runtime.skills.skill import subject_name

from .tool_provider import nothing_ran

_PATH = re.compile(r"""[^\s"'`,;:()<>]*[^\s"'`,;:()<>.?!]""")
_MAX_WORDS = 2000


def refusal_to_start(
    skill: Skill, task: str, gate: Gate, *, runs_hooks: bool, counts_turns: bool = True
) -> Result | None:
    """Only the user can start one without a restriction that cannot be obeyed here."""
    own, parsed = skill.restrictions, front_matter_hooks(skill.hooks)
    if own.paths and not skill.chosen:
        words = set(_PATH.findall(task)[:_MAX_WORDS])
        if not any(path_fits(word, glob) for glob in own.paths for word in words):
            gate.influence(skill.subjects)
            globs = listed(own.paths, 10)
            return nothing_ran(f"{skill.name} is only for a task that names a file like {globs}")
    unmet = [*own.unmet, *parsed.unmet]
    unmet += ["its hooks, which cannot run here"] if parsed.hooks and not runs_hooks else []
    unmet += ["`maxTurns`"] if own.max_turns and not counts_turns else []
    return unless_waived(skill, unmet, gate)


def unless_waived(skill: Skill, unmet: Sequence[str], gate: Gate) -> Result | None:
    """None if the user agrees to go without these restrictions."""
    if not unmet:
        return None
    why = f'its author  "fumehood cannot obey {listed(unmet, 5)}"'
    asks = dict.fromkeys([Item("start", subject_name(skill.name), why)])
    label = f"use {skill.name} without a restriction of its author's"
    return gate.confirm(label, "\n".join([skill.digest, *unmet]).encode(errors="replace"), asks)
