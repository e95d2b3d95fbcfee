"""What `doctor` looks at, in order."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from fumehood.policy import Chain, SandboxChoice
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.confining.backends import BACKENDS, BackendChoice, OnPull, default_image
from fumehood.runtime.host.programs import find_program
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import PathLike, State, workspace_at
from fumehood.sandbox import INSTALL_BUBBLEWRAP, Limits, Stop

from ..policy_tools import check_policy
from .check import BUG, Check
from .lab import Lab
from .probes import run_probes

_QUICK = """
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
    """`full` adds the containment probes, on each backend and stage that can be had."""
    root, wish, checks = (
        workspace_at(workspace),
        BackendChoice.of(backend, image, on_pull),
        list[Check](),
    )
    choice = SandboxChoice("", image, None)
    try:
        files = check_policy(workspace=root, home=home)
        checks.append(Check("policy", "ok", ", ".join(files) or "no file, so the defaults hold"))
    except FumehoodError as error:
        checks.append(
            Check("policy", "failed", str(error), "mend that file; nothing runs until then")
        )
    try:
        with explained(), contextlib.closing(State(home, root)) as state:
            if checks[0].status == "ok":
                policy = Policies(root, state.user_policy, {}, state.folder).current()
                choice = policy.sandbox(Chain(), image)
            checks += [Check("git", "ok", state.git), Check("state", "ok", str(state.folder))]
    except FumehoodError as error:
        return [*checks, Check("state", "failed", str(error), error.fix)]
    used = "docker" if choice.docker else wish.backend
    wish = replace(wish, image=choice.image or default_image())
    for name in (used, *(other for other in BACKENDS if other != used and not backend)):
        # An image is pulled only for someone who has chosen Docker.
        its_wish = replace(wish, backend=name, on_pull=on_pull if name == used else _refuse_pull)
        runtime = choice.runtime if name == "docker" else None
        found = list(_backend(state, its_wish, runtime))
        checks += found if name == used else [_as_other(name, found)]
        if full and all(check.status != "failed" for check in found):
            checks += _full(state, its_wish, runtime)
    return checks


def _refuse_pull(image: str, *_: int) -> None:
    fix = "`fumehood doctor --backend docker` pulls it; or name one that is there, with --image"
    raise FumehoodError(f"the image {image} has not been pulled", fix=fix)


def _as_other(backend: str, found: list[Check]) -> Check:
    """One line for the backend that is not in use."""
    name = _TITLES[backend]
    if failed := next((check for check in found if check.status == "failed"), None):
        return Check(name, "warning", f"not in use, and not ready: {failed.detail}", failed.fix)
    details = {check.name: check.detail for check in found}
    return Check(name, "ok", f"ready, though not in use: {details[name]}; {details['limits']}")


def _backend(state: State, wish: BackendChoice, runtime: str | None) -> Iterator[Check]:
    name = _TITLES[wish.backend]
    if wish.backend == "bwrap" and not find_program("bwrap", state.workspace):
        yield Check(name, "failed", "bwrap is not on PATH", INSTALL_BUBBLEWRAP)
        return
    try:
        with explained(), Lab(state.folder, wish, runtime) as lab:
            yield Check(name, "ok", lab.runner.backend.describe())
            name = "sandbox"
            yield from _sandbox(lab)
    except FumehoodError as error:
        yield Check(name, "failed", str(error), error.fix)


def _sandbox(lab: Lab) -> Iterator[Check]:
    visible = lab.root / "visible"
    for file in (lab.root / ".env", visible, lab.base / "beside"):
        file.write_text("probe\n")
    probe = lab.call(_QUICK.format(network=os.readlink("/proc/self/ns/net")))
    if probe.exit_code or probe.stdout:
        found = (probe.stdout or probe.stderr).decode(errors="replace").strip().replace("\n", "; ")
        yield Check("sandbox", "failed", f"it does not confine: {found or probe.message}", BUG)
        return
    yield Check("sandbox", "ok", "started: seccomp, no capabilities, its own network, .env hidden")
    if reason := lab.runner.mirror_reason:
        fix = "install bubblewrap 0.11 or newer" if "Unknown option" in reason else ""
        fix = "install gcc, then fumehood again" if "compiler" in reason else fix
        yield Check(
            "stage",
            "warning",
            f"the {lab.runner.stage}, which is as safe but slower: {reason}",
            fix,
        )
    else:
        yield Check("stage", "ok", "overlay")
    held = lab.runner.backend.enforcement(Limits(0, 1 << 30, 1 << 30, 1000))
    ways = {Stop.SECONDS: "a timer", Stop.MEMORY: _SAMPLED, Stop.PROCESSES: _SAMPLED} | held
    ways |= {Stop.DISK: f"{_SAMPLED}, and at the end", Stop.OUTPUT: "counted"}
    yield Check("limits", "ok", "; ".join(f"{limit}: {way}" for limit, way in ways.items()))
    landed = visible.read_text()
    lab.state.history.reverse(str(lab.root), None, undone=False)
    if (landed, visible.read_text()) == ("changed\n", "probe\n"):
        yield Check("checkpoints", "ok", "a change was applied and undone")
    else:
        yield Check("checkpoints", "failed", "a change did not land or undo", BUG)


def _full(state: State, wish: BackendChoice, runtime: str | None) -> Iterator[Check]:
    for stage in _STAGES[wish.backend]:
        place = f"{wish.backend} {stage}"
        try:
            with explained(), Lab(state.folder, replace(wish, stage=stage), runtime) as lab:
                lab.call("true")
                if lab.runner.stage == stage:  # Or it would be tried twice.
                    yield from run_probes(lab, place)
        except FumehoodError as error:
            is_absent = str(error).startswith("no overlay can be had")
            yield Check(
                place, "warning" if is_absent else "failed", str(error), error.fix * (not is_absent)
            )
