"""Whether the installed versions of the programs that fumehood wraps still fit it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fumehood.approvals import shortened
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.host.programs import find_program, path_outside
from fumehood.runtime.wrap.fitness import record_fit
from fumehood.runtime.wrap.programs import PROGRAMS

from .fixture import BUG, Check

_SECONDS = 120
_KEPT = ("DOCKER_", "FUMEHOOD_IMAGE", "TMPDIR", "PYTHON")


def check_programs(root: str, state: Path, choice: BackendChoice) -> Iterator[Check]:
    """One that does not fit is refused from then on. Calls still work, so it is a warning."""
    for name in PROGRAMS:
        if not (found := find_program(name, root)):
            continue
        command = [sys.executable, "-P", "-m", f"{__package__}.trial", name, str(state)]
        environment = {n: value for n, value in os.environ.items() if n.startswith(_KEPT)}
        environment |= {"PATH": path_outside(root)}
        environment.setdefault("DOCKER_CONFIG", os.path.expanduser("~/.docker"))
        with tempfile.TemporaryDirectory() as home:
            try:
                done = subprocess.run(
                    [*command, choice.backend, choice.image or ""],
                    env=environment | {"HOME": home},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_SECONDS,
                )
            except subprocess.TimeoutExpired:
                yield Check(name, "warning", f"{found} did not end a trial in {_SECONDS} s", BUG)
                continue
        cause = shortened(done.stdout.decode(errors="replace").strip(), 500)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            yield Check(name, "warning", f"{found} could not be tried: {last}", BUG)
            continue
        record_fit(state, Path(found).resolve(), cause or None)
        if cause:
            fix = f"update fumehood, or go back to an earlier {name}"
            yield Check(name, "warning", f"`fumehood {name}` refuses {found}: {cause}", fix)
        else:
            yield Check(name, "ok", f"{found}: an edit and a command passed the gate")
