"""The spec of the sandbox that a wrapped program runs in.

Guarantees: it is shown no file of the workspace or the home folder, only the skeleton; it gets none
of the user's variables but the locale's and the terminal's; and it shares no folder with a call.
"""

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from fumehood.policy import Policy, ReadAccess
from fumehood.rollback import Workspace
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.confining.confinement import DEFAULT_DISK
from fumehood.runtime.gate.confining.limits import with_default_limits
from fumehood.runtime.gate.preamble import LOCALE_AND_TERMINAL
from fumehood.runtime.host.programs import find_program
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import CHANNEL, RUNTIME, Egress, GitSpec, Limits, Mount, Spec, find_toolchain

from .skeleton import Skeleton

PROGRAM, SHIMS = f"{RUNTIME}/program", f"{RUNTIME}/shims"
_TERMINAL = re.compile(r"TERM_PROGRAM(_VERSION)?|VTE_VERSION|COLORFGBG")


def find_installed(name: str, root: str, fix: str) -> Path:
    """Its real path."""
    if found := find_program(name, root):
        return Path(found).resolve()
    raise FumehoodError(f"there is no `{name}` on PATH, outside the workspace", Outcome.FAILED, fix)


def package_of(program: Path, marker: str = "package.json") -> Path | None:
    """The folder that it was installed with, if it needs more than its own file."""
    above = (
        folder for folder in program.parents[:2] if not Path(user_home()).is_relative_to(folder)
    )
    return next((folder for folder in above if (folder / marker).is_file()), None)


def show_program(skeleton: Skeleton, program: Path, package: Path | None) -> str:
    """Returns its path inside. It lies in no folder that the program could rearrange."""
    if package:
        skeleton.bind(PROGRAM, package, writable=False)
        return f"{PROGRAM}/{program.relative_to(package)}"
    skeleton.bind(place := f"{PROGRAM}/{program.name}", program, writable=False)
    return place


def write_shims(skeleton: Skeleton, names: Iterable[str], preludes: Mapping[str, str]) -> None:
    """For each name, a command on PATH that hands itself and its folder to that channel."""
    folder = skeleton.bind(SHIMS, writable=False)
    for name in names:
        line = f'exec {CHANNEL} {shlex.quote(name)} "$PWD" "$@"'
        (folder / name).write_text(f"#!/bin/sh\n{preludes.get(name, '')}\n{line}\n")
        (folder / name).chmod(0o755)


def _interpreter(program: Path, root: str) -> tuple[tuple[Mount, ...], Mapping[str, str]]:
    """The mounts and variables that a script needs, such as npm's launcher."""
    with program.open("rb") as file:
        words = os.fsdecode(file.readline(256)).removeprefix("#!").split()[:2]
        is_script = file.seek(0) == 0 and file.read(2) == b"#!" and words
    named = is_script and (words[-1] if words[0].endswith("/env") else words[0])
    found = named and (named if named.startswith("/") else find_program(named, root))
    folder = os.path.dirname(os.path.realpath(found)) if found else ""
    toolchain = find_toolchain({"PATH": folder}, user_home(), root)
    return (toolchain.mounts if found else ()), toolchain.environment


def outer_spec(
    gate: Gate,
    scratch: Path,
    skeleton: Skeleton,
    program: Path,
    argv: Iterable[str],
    variables: Mapping[str, str],
    egress: Egress,
) -> Spec:
    policy, chain, home = gate.policies.current(), gate.chain(), user_home()
    mounts, environment = _interpreter(program, gate.root)
    for mount in mounts:  # Docker would make these as root.
        if skeleton.covers(mount.path) and os.path.isdir(mount.path):
            skeleton.make_folder(mount.path)
    passed = (n for n in os.environ if LOCALE_AND_TERMINAL.fullmatch(n) or _TERMINAL.fullmatch(n))
    own = {"HOME": home, "SHELL": "/bin/bash", "PATH": f"{SHIMS}:{environment['PATH']}"}
    for name in ("empty", "home"):
        (scratch / name).mkdir()
    spec = Spec(
        argv=tuple(argv),
        workspace=Workspace(str(scratch / "empty")),
        mounts=mounts,
        read_access=ReadAccess(policy, chain),
        searched=(),
        withheld=(),
        environment={name: os.environ[name] for name in passed} | own | dict(variables),
        home=scratch / "home",
        tmp=skeleton.tmp,
        user_home=home,
        limits=Limits(math.inf, DEFAULT_DISK),
        git=GitSpec(),
        egress=egress,
        files={},
        home_links={},
        cwd=gate.root,
    )
    capacity = gate.backends.runner(policy, chain).backend.capacity
    # A rule's limits are about calls. The program needs more memory and threads than most.
    unruled = Policy([], policy.context)
    return replace(with_default_limits(spec, unruled, chain, capacity), binds=dict(skeleton.binds))
