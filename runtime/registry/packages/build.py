"""Building one skill's environment, as a gate call under the skill's chain and the user's policy.

Guarantees: the sandbox has an empty workspace and a new home, so no two builds share a file; it
can only read from the user's indexes, and never holds their logins; and its output is treated as
untrusted, and touched only after it has exited.
"""

import json
import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, InternalRequest
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.host.programs import path_outside
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills.installed.declared import name_of
from fumehood.runtime.skills.installed.environments import IN_IMAGE
from fumehood.runtime.skills.skill import Skill
from fumehood.runtime.state.policies import Policies, given_files
from fumehood.runtime.state.state import State, open_state, places
from fumehood.sandbox import Mount, Scratch, Streams, open_folder, sweep

from .indexes import Indexes, configured_indexes

MAX_ENTRIES = 500_000
MAX_DEPTH = 64
_WHY = "A build only reads from your package index. FUMEHOOD_INDEX_HOSTS names more of it."


def build(
    skill: Skill,
    packages: Sequence[str],
    node_lock: str,
    target: Path,
    state: Path,
    workspace: str,
    ask: Ask | None,
) -> None:
    """`target` is a new folder on the state's file system."""
    python = [package[4:] for package in packages if package.startswith("pip:")]
    node = {  # Of two versions of a name, the first holds.
        package[4 : len(name_of(package))]: package[len(name_of(package)) + 1 :] or "*"
        for package in reversed(packages)
        if package.startswith("npm:")
    }
    indexes = configured_indexes(pip=bool(python), npm=bool(node))
    job = {"python": python, "node": node, "node_lock": node_lock}
    job |= {"pip": indexes.pip, "npm": indexes.npm}
    request = InternalRequest(
        ("python3", "-I", "-c", Path(__file__).with_name("in_sandbox.py").read_text()),
        Streams(stdin=json.dumps(job).encode()),
        label=f"install packages: {' '.join(package.split(' --hash')[0] for package in packages)}",
        lent=indexes.logins,
    )
    # Naming the default state folder would make `State` look for the user's policy there too.
    home = None if places(None)[0] == state else state
    sweep(temporary := Path(tempfile.gettempdir()))
    with closing(Scratch(temporary)) as scratch:
        empty, rules = scratch.path / "empty", scratch.path / "build.yaml"
        empty.mkdir()
        rules.write_text(json.dumps(_policy(indexes)))
        root = os.path.realpath(empty)
        with closing(open_state(home, root)) as own, _gate(own, skill, rules, ask) as gate:
            shown = [Mount(os.path.realpath(f), f, toolchain=True) for f in indexes.folders]
            confinement = gate.confinement
            confinement.environ["PATH"] = path_outside(workspace)
            left = confinement.set_apart(workspace, shown)
            result = gate.with_policies(gate.policies.of_project(workspace)).call(request)
            if result.outcome is not Outcome.APPLIED or result.status:
                raise _failure(skill.name, result)
            os.close(open_folder(str(left)))
            target.mkdir()
            for part, wanted in (("python", python), ("node_modules", node)):
                if wanted:
                    _sanitize_and_move(left / part, target / part)
    if python and not os.path.exists(target / "python/bin/python"):
        (target / IN_IMAGE).touch()


def _policy(indexes: Indexes) -> dict[str, object]:
    allowed = {
        "net": [
            f"{method} {place}" for place in indexes.net_patterns for method in ("GET", "HEAD")
        ],
        "secret": [binding.name for binding in indexes.logins],
    }
    rule = {
        "who": "*",
        "only": {action: targets for action, targets in allowed.items() if targets},
        "deny": {"write": ["**"]} | {a: ["*"] for a, targets in allowed.items() if not targets},
        "why": _WHY,
    }
    return {"version": 1, "rules": [rule]}


def _gate(state: State, skill: Skill, rules: Path, ask: Ask | None) -> AbstractContextManager[Gate]:
    root = state.workspace
    given = given_files(rules) | given_files(skill.policy_files)
    policies = Policies(root, state.user_policy, given, state.folder)
    return Gate.open(state, root, policies, BackendChoice.of(None, None), skill=skill, ask=ask)


def _failure(name: str, result: Result) -> FumehoodError:
    if result.outcome is Outcome.INTERRUPTED:
        raise KeyboardInterrupt
    lines = (result.stdout + result.stderr).decode(errors="replace").split("\n")
    errors = [line for line in lines if "error" in line.lower() and "log" not in line] or lines
    causes = [f"{d.sentence} ({d.rule})" for d in result.denials if d.action != "read"][:2]
    causes += [result.message, *result.notes[:2]]
    causes += [shortened(line.strip(), 200) for line in errors if line.strip()][-3:]
    outcome = Outcome.FAILED if result.outcome is Outcome.APPLIED else result.outcome
    is_refused = any(denial.action in ("net", "secret") for denial in result.denials)
    return FumehoodError(
        f"the packages of {name} were not built: {' '.join(filter(None, causes))}",
        Outcome.REFUSED if is_refused else outcome,
    )


def _sanitize_and_move(built: Path, place: Path) -> None:
    """Keep only files, folders and symlinks, with plain modes. No symlink is followed here."""
    if built.is_symlink() or not built.is_dir():
        raise FumehoodError(f"the build left no folder {built.name}", Outcome.FAILED)
    pending, seen = [(built, 0)], 0
    while pending:
        folder, depth = pending.pop()
        folder.chmod(0o755)
        for entry in list(os.scandir(folder)):
            mode, seen = entry.stat(follow_symlinks=False).st_mode, seen + 1
            if seen > MAX_ENTRIES or depth > MAX_DEPTH:
                most = f"{MAX_ENTRIES:,} files, {MAX_DEPTH} folders deep"
                raise FumehoodError(f"an environment may hold {most}", Outcome.FAILED)
            if stat.S_ISDIR(mode):
                pending.append((Path(entry.path), depth + 1))
            elif stat.S_ISREG(mode):
                os.chmod(entry.path, 0o755 if mode & stat.S_IXUSR else 0o644)
            elif not stat.S_ISLNK(mode):
                os.unlink(entry.path)
    built.rename(place)
