"""The checks that `doctor` runs, in order."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fumehood.policy import Chain, SandboxChoice
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.confining.backends import BACKENDS, BackendChoice, OnPull, default_image
from fumehood.runtime.gate.reporting.notes import size
from fumehood.runtime.host.programs import find_program
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import PathLike, State, open_state, workspace_at
from fumehood.sandbox import INSTALL_BUBBLEWRAP, Limits, Stop

from ..policy_tools import check_policy
from .fixture import BUG, Check, ProbeFixture, attempt
from .probes import run_probes
from .programs import check_programs
from .secrets import check_secrets
from .settings import check_task_files, check_variables
from .stores import check_stores, check_workspace
from .team import check_team_policy

_QUICK_PROBE = """
grep -q '^CapEff:.0*$' /proc/self/status || echo it has capabilities
grep -q '^Seccomp:.2' /proc/self/status || echo no seccomp filter
[ "$(readlink /proc/self/ns/net)" = '{network}' ] && echo it shares the network
[ -s .env ] && echo .env can be read
[ -s visible ] || echo the workspace cannot be read
[ -e ../beside ] && echo it sees beyond the workspace
echo changed > visible
"""
_TITLES = {"bwrap": "bubblewrap", "docker": "docker"}
_STAGES = {"bwrap": ("overlay", "mirror"), "docker": ("overlay", "mirror", "copy")}
_SAMPLED = "sampled every 50 ms"


def doctor(
    workspace: PathLike = ".",
    *,
    home: PathLike | None = None,
    full: bool = False,
    backend: str | None = None,
    image: str | None = None,
    on_pull: OnPull | None = None,
) -> list[Check]:
    """Check this machine. `full` adds the containment probes on each usable backend and stage."""
    root = workspace_at(workspace)
    checks = list(check_variables())
    if _has_failed(checks):
        return checks
    requested, by_policy = BackendChoice.of(backend, image, on_pull), SandboxChoice("", image, None)
    checks.append(policy := _policy(root, home))
    checks += check_team_policy()
    try:
        with explained(), contextlib.closing(open_state(home, root)) as state:
            policies = Policies(root, state.user_policy, {}, state.folder)
            if policy.status == "ok":
                by_policy = policies.current().sandbox(Chain(), image)
            checks += [Check("git", "ok", state.git), *(stores := [*check_stores(state.folder)])]
            if not _has_failed(stores):
                checks += [*check_secrets(state), *check_task_files(root, state.folder, home)]
            checks += check_workspace(root)
    except FumehoodError as error:
        fix = error.fix or "move that away, or set FUMEHOOD_HOME to another folder"
        return [*checks, Check("state", "failed", str(error), fix)]
    checks += _backends(state, requested, by_policy, full=full, only=bool(backend))
    if not _has_failed(checks):
        opened = attempt("workspace", lambda: _open_gate(root, home, policies, requested))
        checks += [opened] if _has_failed([opened]) else []
        in_use = replace(requested, backend="docker" if by_policy.docker else requested.backend)
        checks += check_programs(root, state.folder, replace(in_use, image=by_policy.image))
    return checks


def _has_failed(checks: Iterable[Check]) -> bool:
    return any(check.status == "failed" for check in checks)


def _policy(root: str, home: PathLike | None) -> Check:
    def files() -> str:
        return ", ".join(check_policy(workspace=root, home=home)) or "no file, so the defaults hold"

    return attempt("policy", files, "mend that file; nothing runs until then")


def _open_gate(root: str, home: PathLike | None, policies: Policies, choice: BackendChoice) -> None:
    """All that precedes a call here. The probes have a workspace and a state of their own."""
    with (
        contextlib.closing(open_state(home, root)) as state,
        Gate.open(state, root, policies, choice),
    ):
        pass


def _backends(
    state: State, requested: BackendChoice, by_policy: SandboxChoice, *, full: bool, only: bool
) -> Iterator[Check]:
    """The one that is in use; then the others, unless `only` that is wanted."""
    on_pull = requested.on_pull
    used = "docker" if by_policy.docker else requested.backend
    requested = replace(requested, image=by_policy.image or default_image())
    for name in (used, *(other for other in BACKENDS if other != used and not only)):
        # An image is pulled only for someone who has chosen Docker.
        choice = replace(requested, backend=name, on_pull=on_pull if name == used else _refuse_pull)
        runtime = by_policy.runtime if name == "docker" else None
        found = list(_backend(state, choice, runtime))
        yield from found if name == used else [_unused_backend(name, found)]
        if full and not _has_failed(found):
            yield from _full(state, choice, runtime)


def _refuse_pull(image: str, *_: int) -> None:
    fix = "`fumehood doctor --backend docker` pulls it; or name one that is there, with --image"
    raise FumehoodError(f"the image {image} has not been pulled", fix=fix)


def _unused_backend(backend: str, found: list[Check]) -> Check:
    """One line for the backend that is not in use."""
    name = _TITLES[backend]
    if failed := next((check for check in found if check.status == "failed"), None):
        return Check(name, "warning", f"not in use, and not ready: {failed.detail}", failed.fix)
    details = {check.name: check.detail for check in found}
    return Check(name, "ok", f"ready, though not in use: {details[name]}; {details['limits']}")


def _backend(state: State, choice: BackendChoice, runtime: str | None) -> Iterator[Check]:
    name = _TITLES[choice.backend]
    if choice.backend == "bwrap" and not find_program("bwrap", state.workspace):
        yield Check(name, "failed", "bwrap is not on PATH", INSTALL_BUBBLEWRAP)
        return
    try:
        with explained(), ProbeFixture(state.folder, choice, runtime) as fixture:
            yield Check(name, "ok", fixture.runner.backend.describe())
            name = "sandbox"
            yield from _sandbox(fixture)
    except FumehoodError as error:
        yield Check(name, "failed", str(error), error.fix)


def _sandbox(fixture: ProbeFixture) -> Iterator[Check]:
    visible = fixture.root / "visible"
    for file in (fixture.root / ".env", visible, fixture.base / "beside"):
        file.write_text("probe\n")
    probe = fixture.call(_QUICK_PROBE.format(network=os.readlink("/proc/self/ns/net")))
    if probe.exit_code or probe.stdout:
        found = (probe.stdout or probe.stderr).decode(errors="replace").strip().replace("\n", "; ")
        yield Check("sandbox", "failed", f"it does not confine: {found or probe.message}", BUG)
        return
    yield Check("sandbox", "ok", "started: seccomp, no capabilities, its own network, .env hidden")
    if reason := fixture.runner.mirror_reason:
        fix = "install bubblewrap 0.11 or newer" if "Unknown option" in reason else ""
        fix = "install gcc, then fumehood again" if "compiler" in reason else fix
        detail = f"the {fixture.runner.stage}, which is as safe but slower: {reason}"
        yield Check("stage", "warning", detail, fix)
    else:
        yield Check("stage", "ok", "overlay")
    enforced = fixture.runner.backend.enforcement(Limits(0, 1 << 30, 1 << 30, 1000))
    methods = {Stop.SECONDS: "a timer", Stop.MEMORY: _SAMPLED, Stop.PROCESSES: _SAMPLED} | enforced
    methods |= {Stop.DISK: f"{_SAMPLED}, and at the end", Stop.OUTPUT: "counted"}
    capacity = fixture.runner.backend.capacity
    methods[Stop.MEMORY] += f", {size(capacity.default_memory)} by default"
    methods[Stop.PROCESSES] += f", {capacity.default_processes} by default"
    yield Check("limits", "ok", "; ".join(f"{limit}: {how}" for limit, how in methods.items()))
    applied = visible.read_text()
    fixture.state.history.reverse(str(fixture.root), None, undone=False)
    if (applied, visible.read_text()) == ("changed\n", "probe\n"):
        yield Check("checkpoints", "ok", "a change was applied and undone")
    else:
        yield Check("checkpoints", "failed", "a change did not land or undo", BUG)


def _full(state: State, choice: BackendChoice, runtime: str | None) -> Iterator[Check]:
    for stage in _STAGES[choice.backend]:
        place = f"{choice.backend} {stage}"
        staged = replace(choice, stage=stage)
        try:
            with explained(), ProbeFixture(state.folder, staged, runtime) as fixture:
                fixture.call("true")
                if fixture.runner.stage == stage:  # A fallback stage gets its own turn.
                    yield from run_probes(fixture, place)
        except FumehoodError as error:
            if str(error).startswith("no overlay can be had"):
                yield Check(place, "warning", str(error))
            else:
                yield Check(place, "failed", str(error), error.fix)
