"""Finding out whether this machine can run calls, by running some."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fumehood.sandbox import INSTALL_BUBBLEWRAP, Streams

from .errors import FumehoodError, explained
from .gate import Gate, Request
from .policies import Policies
from .policy_tools import check_policy
from .programs import find_program
from .result import Outcome, Result
from .state import PathLike, State, workspace_at

_PROBE = """
grep -q '^Seccomp:.2' /proc/self/status || echo no seccomp filter
grep -q '^CapEff:.0*$' /proc/self/status || echo it has capabilities
[ "$(readlink /proc/self/ns/net)" = "$1" ] && echo it shares the network
[ -s .env ] && echo .env can be read
[ -s visible ] || echo the workspace cannot be read
[ -e ../beside ] && echo it sees beyond the workspace
true
"""


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    fix: str = ""


def doctor(workspace: PathLike = ".", *, home: PathLike | None = None) -> list[Check]:
    return list(_checks(workspace_at(workspace), home))


def _checks(root: str, home: PathLike | None) -> Iterator[Check]:
    try:
        files = check_policy(workspace=root, home=home)
        yield Check("policy", "ok", ", ".join(files) or "no file, so the defaults hold")
    except FumehoodError as error:
        yield Check("policy", "failed", str(error), "mend that file; nothing runs until then")
    if program := find_program("bwrap", root):
        with contextlib.suppress(OSError):  # The sandbox check says what is wrong with it.
            version = subprocess.run([program, "--version"], capture_output=True, timeout=10).stdout
            yield Check("bubblewrap", "ok", f"{os.fsdecode(version).strip()} at {program}")
    else:
        yield Check("bubblewrap", "failed", "bwrap is not on PATH", INSTALL_BUBBLEWRAP)
    try:
        with explained(), contextlib.closing(State(home, root)) as state:
            yield Check("git", "ok", state.git)
            yield Check("state", "ok", str(state.folder))
            if program:
                yield from _sandbox()
    except FumehoodError as error:
        yield Check("sandbox" if error.fix else "state", "failed", str(error), error.fix)


def _sandbox() -> Iterator[Check]:
    """In a workspace and a state of its own, so that it leaves no trace in the user's."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        base = Path(folder).resolve()
        root = base / "workspace"
        root.mkdir()
        for file in (root / ".env", root / "visible", base / "beside"):
            file.write_text("probe\n")
        state = stack.enter_context(contextlib.closing(State(base / "state", str(root))))
        policies = Policies(str(root), state.user_policy, {})
        policies.layers.clear()  # The probe is fumehood's own, and tests the machine alone.
        gate = stack.enter_context(
            contextlib.closing(Gate(state, str(root), None, policies, None, 0))
        )

        def call(script: str) -> Result:
            result = gate.call(
                Request(
                    ("sh", "-c", script, "sh", os.readlink("/proc/self/ns/net")),
                    Streams(bool, bool),
                    60,
                )
            )
            if result.outcome is not Outcome.APPLIED:
                cause = result.message.removesuffix(" Nothing was applied.")
                raise FumehoodError(
                    cause, fix=dict(result.hints).get("fix", "report this as a bug")
                )
            return result

        probe = call(_PROBE)
        if probe.status or probe.stdout:
            found = (
                (probe.stdout or probe.stderr).decode(errors="replace").strip().replace("\n", "; ")
            )
            yield Check(
                "sandbox", "failed", f"it does not confine: {found}", "report this as a bug"
            )
            return
        yield Check(
            "sandbox", "ok", "started: seccomp, no capabilities, its own network, .env hidden"
        )
        if reason := gate.backend.mirror_reason:
            fix = "install bubblewrap 0.11 or newer" if "Unknown option" in reason else ""
            fix = "install gcc, then fumehood again" if "compiler" in reason else fix
            yield Check(
                "stage", "warning", f"the mirror, which is as safe but slower: {reason}", fix
            )
        else:
            yield Check("stage", "ok", "overlay")
        call("echo changed > visible")
        landed = (root / "visible").read_text()
        state.history.reverse(str(root), None, undone=False)
        if (landed, (root / "visible").read_text()) == ("changed\n", "probe\n"):
            yield Check("checkpoints", "ok", "a change was applied and undone")
        else:
            yield Check(
                "checkpoints", "failed", "a change did not land or undo", "report this as a bug"
            )
