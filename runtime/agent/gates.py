"""Adapters between the agent and the gate: skill menus, gates for skills, and tool callers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.policy import Action, Chain, Policy, Verdict
from fumehood.policy.rule import SKILLS
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, InternalRequest, Principal, Request, Signals, Streams
from fumehood.runtime.gate.authorship import authored_files
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.gate.request import prepares
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.skills.index import SkillIndex
from fumehood.runtime.skills.manifest import manifest_in
from fumehood.runtime.state.policies import Policies, given_files

from .approved_menu import approved_of
from .progress import Observer

if TYPE_CHECKING:
    from .tools import Caller


@explained()
def menu_for(gate: Gate) -> SkillIndex:
    policy, chain = gate.policies.current(), gate.chain()
    is_restricted, offered = policy.restricts(chain, Action.READ), list[str]()

    def hides(folder: str) -> bool:
        is_hidden = is_restricted and _is_hidden(policy, chain, folder)
        offered.extend(() if is_hidden else [folder])
        return is_hidden

    menu = SkillIndex.of(gate.root, gate.state.folder, hides)
    if offered and authored_files(gate.state, gate.root):  # A model reads their descriptions.
        gate.load([str(f.resolve()) for folder in offered if (f := manifest_in(Path(folder)))])
    return approved_of(menu, gate, policy) if SKILLS in policy.locks else menu


def _is_hidden(policy: Policy, chain: Chain, folder: str | Path) -> bool:
    file = manifest_in(Path(folder))
    if file is None or not (real := file.resolve()).is_relative_to(policy.context.workspace):
        return False
    return policy.decide(chain, Action.READ, str(real)).verdict is Verdict.DENY


@explained()
def picked_by_model(name: str, gate: Gate) -> Skill:
    """Load a skill from the menu, unless that would reveal files that the chain may not read."""
    skill = skill_named(name, gate.root, gate.state.folder)
    if skill is None or skill.name != name or not skill.implicit:
        raise FumehoodError("it has changed since it was offered")
    if is_hidden_from(gate, skill):
        raise FumehoodError("its files may not be read here", Outcome.REFUSED)
    check_approved(gate.policies.current(), skill.subjects)
    return replace(skill, chosen=False)


def is_hidden_from(gate: Gate, skill: Skill) -> bool:
    return not skill.installed and _is_hidden(gate.policies.current(), gate.chain(), skill.folder)


def gate_for(
    parent: Gate, skills: Sequence[Skill], variables: Mapping[str, str] | None = None
) -> Gate:
    """Derive a gate whose chain adds these skills, with their accepted draft policies."""
    gate = parent.derive(principal_for(parent.root, skills, variables))
    return gate.with_policies(with_drafts(parent, skills))


def principal_for(
    root: str, skills: Sequence[Skill], variables: Mapping[str, str] | None = None
) -> Principal:
    lead = replace(skills[0], bundled_with=tuple(skills[1:]))
    return Principal(lead, variables={"CLAUDE_PROJECT_DIR": root, **(variables or {})})


def with_drafts(gate: Gate, skills: Sequence[Skill]) -> Policies:
    drafts = given_files([file for skill in skills for file in skill.policy_files])
    if drafts.keys() <= gate.policies.given.keys():
        return gate.policies
    state = gate.state
    return Policies(gate.root, state.user_policy, {**drafts, **gate.policies.given}, state.folder)


def caller_for(gate: Gate, observer: Observer, timeout: float | None) -> "Caller":
    def call(request: Request) -> Result:
        if request.tool and not prepares(request):
            observer.call(request.tool, gate.state.redactor.text(request.text))
        return gate.call(request)

    return caller_through(call, timeout)


def caller_through(
    call: Callable[[Request], Result], timeout: float | None, signals: Signals | None = None
) -> "Caller":
    def caller(
        command: str | Sequence[str],
        *,
        tool: str,
        label: str | None = None,
        stdin: bytes = b"",
        seconds: float | None = None,
        prepares: bool = False,
        on_stdout: Callable[[bytes], object] = len,
    ) -> Result:
        limit = min((s for s in (seconds, timeout) if s is not None), default=None)
        streams = Streams(on_stdout, stdin=stdin, signals=signals)
        if label is None:
            return call(Request(command, streams, limit, tool))
        return call(InternalRequest(command, streams, limit, tool, label=label, prepares=prepares))

    return caller
