"""Creating and checking a policy, and asking the enforcing engine for a verdict."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fumehood import sandbox
from fumehood.policy import (
    Action,
    Chain,
    Decision,
    Layer,
    Policy,
    PolicyFile,
    Subject,
    parse_policy,
    read_policy,
    starter_policy,
)
from fumehood.policy.verdict import PATH_ACTIONS
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.skills import Skill, list_skills, load_skill
from fumehood.runtime.state.policies import TEAM_POLICY, Policies, given_files, user_home
from fumehood.runtime.state.projects import PROJECT_POLICY
from fumehood.runtime.state.state import PathLike, places, workspace_at
from fumehood.runtime.state.workspace_policy import WorkspacePolicy, workspace_policy

from .secrets import Secrets


@explained()
def explain(
    who: str,
    action: str,
    target: str,
    *,
    depth: int = 0,
    policy: PathLike | Sequence[PathLike] = (),
    workspace: PathLike = ".",
    home: PathLike | None = None,
    by_model: bool = False,
) -> Decision:
    """The verdict for `agent` together with `who`: subjects or skill folders, with commas between.

    They count as chosen by the user, as with `--skill`, unless `by_model` is set.
    """
    if action.lower() not in list(Action):
        raise FumehoodError(f"{action!r} is not an action; they are {', '.join(Action)}")
    root, (folder, user_policy) = workspace_at(workspace), places(home)
    subjects: list[Subject] = []
    skills: list[Skill] = []
    for name in (part.strip() for part in who.split(",")):
        if skill := _resolve_skill(name, root, home):
            subjects += skill.subjects
            skills += [*skill.requires, skill]
        elif name.lower() != "agent":
            subjects.append(Subject(name.lower()))
    chain = Chain(tuple(replace(subject, chosen=not by_model) for subject in subjects), depth)
    path = os.path.normpath(os.path.join(root, os.path.expanduser(target)))
    tools = [mount.path for mount in sandbox.find_toolchain(os.environ, user_home(), root).mounts]
    tools += [*sandbox.SYSTEM_FOLDERS, *(str(skill.folder) for skill in skills)]
    in_toolchain = any(sandbox.within(path, folder) for folder in tools)
    in_toolchain |= sandbox.may_be_copied(os.path.realpath(path))
    given = given_files(policy) | given_files([f for skill in skills for f in skill.policy_files])
    current = Policies(root, user_policy, given, folder).current()
    if action.lower() in PATH_ACTIONS:
        current = in_workspace(current, chain, folder).policy
    targets = _toward_its_hosts(target, folder) if action.lower() == Action.SECRET else []
    found = [
        current.explain(chain, Action(action.lower()), each, toolchain=in_toolchain)
        for each in targets or [target]
    ]
    return max(found, key=lambda decision: decision.verdict)


def _toward_its_hosts(name: str, state: Path) -> list[str]:
    """A stored secret gets the strictest verdict among the hosts that it is bound to."""
    if not (state / "secrets.db").exists():
        return []
    with Secrets(home=state) as secrets:
        hosts = [host for s in secrets.stored() if s.name == name for host in s.hosts]
    return [f"{name}@{host}" for host in hosts]


def in_workspace(policy: Policy, chain: Chain, state: Path) -> WorkspacePolicy:
    """As a call would have it, outside a conversation."""
    with closing(sandbox.TreeScanner(state)) as scanner:
        return workspace_policy(policy, chain, scanner.snapshot, state)


def _resolve_skill(who: str, root: str, home: PathLike | None) -> Skill | None:
    """The skill in a folder, or the installed or project skill whose content affects verdicts."""
    if "/" in who:
        return load_skill(who, root, home=home)
    for found in list_skills(root, home=home) if who.lower().startswith("skill:") else ():
        if f"skill:{found.name}" == who.lower():
            if found.error or not (found.installed or found.path.is_relative_to(root)):
                return None
            return load_skill(found.name, root, home=home)
    return None


@explained()
def check_policy(
    file: PathLike | None = None, *, workspace: PathLike = ".", home: PathLike | None = None
) -> dict[str, int]:
    """Each file that was checked, with its number of rules. By default, all that are in force."""
    return {found.path: len(found.rules) for found in policy_files(file, workspace, home)}


def policy_files(
    file: PathLike | None, workspace: PathLike, home: PathLike | None
) -> Sequence[PolicyFile]:
    folder, user_policy = places(home)
    policies = Policies(workspace_at(workspace), user_policy, {}, folder)
    if file is None:
        return policies.current().files
    # A file that is not in force anywhere may be meant for the team, so it may have `lock`.
    path = os.path.abspath(file)
    guess = Layer.PROJECT if path.endswith(f"/{PROJECT_POLICY}") else Layer.TEAM
    layer = dict(policies.layers).get(path, guess)
    parsed = parse_policy(read_policy(str(file), Layer.GIVEN) or b"", str(file), layer)
    return [replace(parsed, trusted_skills=()) if layer is Layer.PROJECT else parsed]


@explained()
def init_policy(
    file: PathLike | None = None,
    *,
    home: PathLike | None = None,
    template: str = "starter",
    team: bool = False,
) -> str:
    """Write a starting policy, and return its path.

    By default it is the user's; a `team`'s has locks, and by default is `policy.yaml` here.
    """
    path = os.path.abspath(file or ("policy.yaml" if team else places(home)[1]))
    in_force = path == TEAM_POLICY
    text = starter_policy(template, team=team or in_force)
    is_new = not os.path.isdir(os.path.dirname(path))
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    try:
        with open(path, "x", encoding="utf-8") as written:
            written.write(text)
    except FileExistsError:
        raise FumehoodError(f"{path} is there already, and was left as it is") from None
    if in_force:  # Whatever the umask is, every user must be able to read it, and none to write.
        os.chmod(path, 0o644)
        if is_new:
            os.chmod(os.path.dirname(path), 0o755)
    return path
