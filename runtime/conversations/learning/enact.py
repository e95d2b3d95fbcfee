"""Installing a proposed skill once it is approved, after checking it again."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from fumehood.approvals import Question
from fumehood.policy import Action, Chain, Decision, Policy
from fumehood.policy.patterns.wildcards import name_matches
from fumehood.policy.rule import SKILLS
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.approval.proposed import content_of, unless_denied
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills.bundles import list_bundles
from fumehood.runtime.skills.catalog import list_skills
from fumehood.runtime.skills.discovery import learned_folder
from fumehood.runtime.skills.installed.plugins import list_plugins
from fumehood.runtime.skills.installed.store import locked, move_in
from fumehood.runtime.skills.skill import load
from fumehood.runtime.state.state import State
from fumehood.sandbox import Scratch


def enact(state: State, question: Question) -> str:
    call, content = Call.behind(question, state), content_of(question)
    name, policy = content["name"], call.policies.current()
    place = learned_folder(question.workspace, state.folder) / name
    with locked(state.folder), staged(state, name, content["files"]) as folder:
        if not (place.is_dir() and load(place).digest == load(folder).digest):  # Else it is done.
            judged(policy, call.chain)
            check_name(name, policy, state, question.workspace)
            move_in([(folder, place)], state.folder)
    return f"added the skill {name}, untrusted and for this workspace, in {place}"


def judged(policy: Policy, chain: Chain) -> Decision:
    if lock := policy.locks.get(SKILLS):
        raise FumehoodError(f"{lock} locks skills, so none can be learned", Outcome.REFUSED)
    return unless_denied(policy.decide(chain, Action.TOOL, "propose_skill"))


def check_name(name: str, policy: Policy, state: State, workspace: str) -> None:
    subject, skills = f"skill:{name}", list_skills(workspace, home=state.folder)
    taken = {called for skill in skills for called in (skill.name, skill.path.name.lower())}
    taken |= {bundle.name for bundle in list_bundles(home=state.folder)}
    taken |= {plugin.name for plugin in list_plugins(home=state.folder)}
    if name in taken or (learned_folder(workspace, state.folder) / name).exists():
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
def staged(state: State, name: str, files: Mapping[str, str]) -> Iterator[Path]:
    with closing(Scratch(state.folder / "scratch")) as scratch:
        for path, text in files.items():
            file = scratch.path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        yield scratch.path / name
