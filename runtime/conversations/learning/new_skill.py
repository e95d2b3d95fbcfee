"""A skill that a review proposes.

Guarantees: it is written only on a yes, whole, and as it was shown; it does not count as installed;
it names all who had a say in it, whose denies then bind it; and its name is no other skill's,
bundle's or plugin's, and none that a policy speaks of.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field

from fumehood.approvals import Question, shortened
from fumehood.policy import Action, Chain, Decision, Policy
from fumehood.policy.wildcards import name_matches
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.approval.proposed import content_of, unless_denied
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.judging.judge import item_of
from fumehood.runtime.gate.proposal import Proposal, propose
from fumehood.runtime.registry.planning import scanned
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.bundles import list_bundles
from fumehood.runtime.skills.catalog import list_skills
from fumehood.runtime.skills.installed.store import locked, move_in
from fumehood.runtime.skills.loose import learned_in
from fumehood.runtime.skills.plugins.listing import list_plugins
from fumehood.runtime.skills.skill import INFLUENCED_BY, load
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.state import State
from fumehood.runtime.tools.memory.proposing import author_at, check_room_to_ask
from fumehood.sandbox import Scratch

KIND, TOOL = "skill", "propose_skill"
MAX_FILES, MAX_CHARACTERS = 10, 50_000
_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_PATH = re.compile(r"(scripts|references|assets)/\w[\w.-]{0,79}", re.ASCII)
_WHY = 'built-in  "A new skill is always asked about. It starts untrusted."'


class NewSkill(BaseModel):
    name: str
    description: str = Field(min_length=1, max_length=1024)
    instructions: str = Field(min_length=1)
    files: dict[str, str] | None = None


def propose_skill(gate: Gate, skill: NewSkill) -> Result:
    state, name = gate.state, "-".join(re.split(r"[\s_]+", skill.name.strip().lower()))
    had_a_say = " ".join(f"{s.name} {s.alias} {s.forebears}" for s in author_at(gate).subjects)
    files = _files_of(name, skill, tuple(dict.fromkeys(had_a_say.split())))
    files = {path: state.redactor.text(text) for path, text in files.items()}
    if state.redactor.text(paths := " ".join((name, *files))) != paths:
        raise FumehoodError("a skill's name, or that of a file, holds a secret")
    decision = _judged(gate.policies.current(), gate.influenced_chain())
    _check_name(name, gate.policies.current(), state, gate.root)
    check_room_to_ask(gate, KIND)
    with _staged(state, name, files) as folder:
        needs = scanned(load(folder)).needs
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


def enact(state: State, question: Question) -> str:
    call, content = Call.behind(question, state), content_of(question)
    name, policy = content["name"], call.policies.current()
    place = learned_in(question.workspace, state.folder) / name
    with locked(state.folder), _staged(state, name, content["files"]) as folder:
        if not (place.is_dir() and load(place).digest == load(folder).digest):  # Else it is done.
            _judged(policy, call.chain)
            _check_name(name, policy, state, question.workspace)
            move_in([(folder, place)], state.folder)
    return f"added the skill {name}, untrusted and for this workspace, in {place}"


def _files_of(name: str, skill: NewSkill, influences: tuple[str, ...]) -> dict[str, str]:
    """The head of SKILL.md is written here, so it asks for no tools and no packages."""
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


def _judged(policy: Policy, chain: Chain) -> Decision:
    return unless_denied(policy.decide(chain, Action.TOOL, TOOL))


def _check_name(name: str, policy: Policy, state: State, workspace: str) -> None:
    subject, skills = f"skill:{name}", list_skills(workspace, home=state.folder)
    taken = {called for skill in skills for called in (skill.name, skill.path.name.lower())}
    taken |= {bundle.name for bundle in list_bundles(home=state.folder)}
    taken |= {plugin.name for plugin in list_plugins(home=state.folder)}
    if name in taken or (learned_in(workspace, state.folder) / name).exists():
        raise FumehoodError(f"a skill, bundle or plugin is called {name} already", Outcome.REFUSED)
    for file in policy.files:
        origins = [file.pins[subject].origin] if subject in file.pins else []
        origins += [
            rule.origin
            for rule in file.rules
            # A rule for every skill says nothing of this name.
            if any(name_matches(w, subject) and not name_matches(w, "skill:") for w in rule.who)
        ]
        if origins:
            raise FumehoodError(f"{origins[0]} speaks of the name {name}", Outcome.REFUSED)


@contextmanager
def _staged(state: State, name: str, files: Mapping[str, str]) -> Iterator[Path]:
    with closing(Scratch(state.folder / "scratch")) as scratch:
        for path, text in files.items():
            file = scratch.path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        yield scratch.path / name
