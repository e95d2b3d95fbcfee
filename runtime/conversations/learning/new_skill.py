"""Proposing a skill after a review. `enact.py` installs it.

Guarantees: it is written only on approval, whole, and as it was shown; it does not count as
installed; it names every subject that influenced it, whose rules then restrict it; and its name
is no other skill's, bundle's or plugin's, and none that a policy mentions.
"""

import json
import re
from dataclasses import replace

from pydantic import BaseModel, Field

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.gate.proposal import Proposal, propose
from fumehood.runtime.registry.scanning import scan_skill
from fumehood.runtime.result import Result
from fumehood.runtime.skills.skill import INFLUENCED_BY, load
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.tools.memory.proposing import author_at, check_room_to_ask

from .enact import check_name, judged, staged

KIND = "skill"
MAX_FILES, MAX_CHARACTERS = 10, 50_000
_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_PATH = re.compile(r"(scripts|references|assets)/\w[\w.-]{0,79}", re.ASCII)
_WHY = 'built-in  "A new skill is always asked about. It starts untrusted."'


class NewSkill(BaseModel):
    """A skill, as the model drafts it."""

    name: str
    description: str = Field(min_length=1, max_length=1024)
    instructions: str = Field(min_length=1)
    files: dict[str, str] | None = None


def propose_skill(gate: Gate, skill: NewSkill) -> Result:
    state, name = gate.state, "-".join(re.split(r"[\s_]+", skill.name.strip().lower()))
    influencers = " ".join(f"{s.name} {s.alias} {s.forebears}" for s in author_at(gate).subjects)
    files = _files_of(name, skill, tuple(dict.fromkeys(influencers.split())))
    files = {path: state.redactor.text(text) for path, text in files.items()}
    if state.redactor.text(paths := " ".join((name, *files))) != paths:
        raise FumehoodError("a skill's name, or that of a file, holds a secret")
    decision = judged(gate.policies.current(), gate.influenced_chain())
    check_name(name, gate.policies.current(), state, gate.root)
    check_room_to_ask(gate, KIND)
    with staged(state, name, files) as folder:
        needs = scan_skill(load(folder)).needs
    lines: list[Line] = [
        ("note", f"scan: {f.severity} {f.kind} {shortened(f.value, 200)} ({f.file}:{f.line})")
        for f in sorted(needs, key=lambda finding: finding.severity != "serious")
    ] or [("note", "scan: it seems to need nothing, and nothing looks wrong.")]
    for path, text in files.items():
        lines += [("file", f"+++ {name}/{path}")]
        lines += [("added", f"+{line}") for line in text.removesuffix("\n").split("\n")]
    item = replace(item_of(decision), action="add", target=f"skill:{name}", rule=_WHY)
    content, label = {"name": name, "files": files}, "the review after a task"
    return propose(gate, Proposal(KIND, "wants to add a skill", label, [item], lines, content))


def _files_of(name: str, skill: NewSkill, influences: tuple[str, ...]) -> dict[str, str]:
    """The front matter of SKILL.md is generated here, so it asks for no tools or packages."""
    if not _NAME.fullmatch(name):
        raise FumehoodError("a skill's name has up to 64 small letters, digits and hyphens")
    others = skill.files or {}
    if len(others) > MAX_FILES or not all(map(_PATH.fullmatch, others)):
        where = "directly in scripts/, references/ or assets/"
        raise FumehoodError(f"a new skill may have {MAX_FILES} more files, {where}")
    head = {"name": name, "description": " ".join(skill.description.split())}
    fields = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in head.items()]
    if influences:
        fields += ["metadata:", f"  {INFLUENCED_BY}: {json.dumps(', '.join(influences))}"]
    files = {"SKILL.md": "\n".join(("---", *fields, "---", skill.instructions.strip(), ""))}
    files |= others
    if sum(map(len, files.values())) > MAX_CHARACTERS:
        raise FumehoodError(f"a new skill may have {MAX_CHARACTERS:,} characters")
    if any(re.search("[\0\ud800-\udfff]", text) for text in files.values()):
        raise FumehoodError("a new skill's files must be UTF-8 text, with no NUL")
    return files
