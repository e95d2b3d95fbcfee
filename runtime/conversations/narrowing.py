"""A narrower gate for a program's own skill or subagent."""

import os
from dataclasses import replace

from fumehood.runtime.agent.gates import gate_for, is_hidden_from
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill, load_skill
from fumehood.runtime.state.state import PathLike
from fumehood.sandbox import within


def narrowed(gate: Gate, skill: PathLike | Skill | None, depth: int, folder: str) -> Gate:
    """No person has chosen the skill, so it brings no rights of its own."""
    if not isinstance(depth, int) or depth < 0:
        raise FumehoodError("a depth must be a whole number, 0 or above")
    own = os.path.normpath(os.path.join(gate.root, gate.authority.folder))
    # Lexically: a change through a symlink has another path, and is refused.
    if not within(path := os.path.normpath(os.path.join(gate.root, folder or own)), own):
        raise FumehoodError(f"the folder must lie in {own}")
    if skill is not None:
        if not isinstance(skill, Skill):
            skill = load_skill(skill, gate.root, home=gate.state.folder)
        if is_hidden_from(gate, skill):
            raise FumehoodError(f"the files of {skill.name} may not be read here", Outcome.REFUSED)
        gate = gate_for(gate, [replace(skill, chosen=False)])
    return gate.derive(
        depth=depth, folder="" if path == gate.root else os.path.relpath(path, gate.root)
    )
