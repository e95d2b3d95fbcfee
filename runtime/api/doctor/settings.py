"""Checks of the variables and files that calls and tasks read. Each is read as they read it."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from fumehood.runtime.agent.providers.profiles import profile_named
from fumehood.runtime.agent.providers.provider import split_model
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.skills.installed.plugins import active_plugins
from fumehood.runtime.state.state import number_setting
from fumehood.runtime.tools.mcp.settings import find_servers

from .fixture import Check, attempt

_PREFIX = "FUMEHOOD_"
_NUMBERS = ("CHECKPOINT_MIB", "EXPIRY_DAYS", "KEYRING_SECONDS", "SKILL_BUDGET")
_KNOWN = (
    *_NUMBERS,
    *("BACKEND", "DATABASE_URL", "HOME", "IMAGE", "INDEX_HOSTS", "KEYRING_PASSWORD", "MODEL"),
    *("PROFILE", "SOURCES", "STAGE"),
)


def check_variables() -> Iterator[Check]:
    """Only what is wrong."""
    readers: list[Callable[[], object]] = [partial(BackendChoice.of, None, None), _model]
    readers += [partial(number_setting, _PREFIX + name, 1) for name in _NUMBERS]
    for reader in readers:
        if (check := attempt("variables", reader, "correct it, or unset it")).status != "ok":
            yield check
    yield from _misspelt(os.environ)


def _model() -> None:
    if model := os.environ.get("FUMEHOOD_MODEL"):
        try:
            split_model(model)
        except FumehoodError as error:
            raise FumehoodError(f"FUMEHOOD_MODEL is {model!r}; {error}") from None


def _misspelt(environment: Mapping[str, str]) -> Iterator[Check]:
    for name in environment:
        if name.startswith(_PREFIX) and (word := name.removeprefix(_PREFIX)) not in _KNOWN:
            for meant in difflib.get_close_matches(word.upper(), _KNOWN, 1, 0.75):
                fix = f"did you mean {_PREFIX}{meant}?"
                yield Check("variables", "warning", f"{name} has no effect", fix)


def check_task_files(root: str, folder: Path, home: str | os.PathLike[str] | None) -> list[Check]:
    """Only what is wrong. A server that cannot be used is left out of a task, which goes on."""
    checks = [
        attempt("profiles", lambda: profile_named(None, home), "mend that file"),
        attempt("plugins", lambda: active_plugins(folder), "update or remove that plugin"),
    ]
    if failed := [check for check in checks if check.status != "ok"]:
        return failed
    unusable = (server for server in find_servers(root, folder) if server.problem)
    return [
        Check("mcp", "warning", f"{s.file}: {s.problem}", "fumehood mcp list") for s in unusable
    ]
