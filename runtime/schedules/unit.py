"""The systemd user unit that keeps a worker alive, filled in for this installation."""

import os
import re
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import PathLike

NAME = "fumehood-worker.service"
# Calls get the toolchains that PATH leads to. None of these is a secret.
_PASSED = (
    *("PATH", "LANG", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
    *("FUMEHOOD_BACKEND", "FUMEHOOD_IMAGE", "FUMEHOOD_MODEL"),
)


def worker_unit(*, home: PathLike | None = None) -> str:
    variables = {name: os.environ[name] for name in _PASSED if os.environ.get(name)}
    if home := home or os.environ.get("FUMEHOOD_HOME"):
        variables["FUMEHOOD_HOME"] = os.path.abspath(os.path.expanduser(home))
    if re.search(r"""[\\'"]""", sys.executable):
        raise FumehoodError(f"systemd starts no program with a quote in its path: {sys.executable}")
    lines = (f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items())
    template = Template(files(__package__).joinpath(NAME).read_text())
    return template.substitute(python=_quoted(sys.executable), environment="\n".join(lines))


@explained()
def install_worker_unit(*, home: PathLike | None = None, force: bool = False) -> Path:
    """Where systemd looks for this user's units. It is neither enabled nor started."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    file, text = settings / "systemd/user" / NAME, worker_unit(home=home).encode()
    if not force and file.exists() and file.read_bytes() != text:
        fix = "compare it with `fumehood schedule unit`; --force replaces it"
        raise FumehoodError(f"{file} exists, and is another", Outcome.REFUSED, fix)
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, text, 0o644)
    return file


def _quoted(text: str) -> str:
    if not text.isprintable():
        raise FumehoodError(f"{text!r} cannot be written into a unit")
    return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("%", "%%") + '"'
