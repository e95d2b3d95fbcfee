"""What the host's git is set to do. Listing settings runs nothing."""

import os

from fumehood.frozen import frozen
from fumehood.git_process import run_git

_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_CONFIG")
_NO_REPOSITORY = {"GIT_DIR": os.devnull}


@frozen
class Setting:
    """One key of a git configuration."""

    key: str
    value: str
    file: str
    """Empty for one from the environment."""
    has_value: bool = True
    """A key alone means true."""


def git_settings(git: str, folder: str) -> list[Setting] | None:
    """Those in force in a folder, in the order that git reads them; None if it cannot."""
    settings, complaint = _listed([git, "-c", "safe.directory=*", "config"], folder, {})
    no_repository = b"not a git repository" in complaint or b"gitfile" in complaint
    return user_settings(git) if settings is None and no_repository else settings


def user_settings_in(git: str, folder: str) -> list[Setting] | None:
    """Those in force in a folder, but for the repository's own and what they include."""
    command = [git, "-c", "safe.directory=*", "config", "--show-scope"]
    return _listed(command, folder, {})[0]


def user_settings(git: str, file: str | None = None) -> list[Setting] | None:
    """The system's and the user's, or those of one file. No repository is looked at.

    So `include` is followed, and `includeIf` is only listed.
    """
    options = ["--includes", "--file", file] if file else []
    return _listed([git, "config", *options], "/", _NO_REPOSITORY)[0]


def _listed(
    command: list[str], folder: str, variables: dict[str, str]
) -> tuple[list[Setting] | None, bytes]:
    environment = {k: v for k, v in os.environ.items() if k not in _ELSEWHERE}
    environment |= variables | {"LC_ALL": "C"}
    try:
        done = run_git(
            [*command, "--list", "--show-origin", "-z"], environment, cwd=folder, timeout=5
        )
    except TimeoutError:
        return None, b""
    if done.returncode != 0:
        return None, done.stderr
    fields, settings = os.fsdecode(done.stdout).split("\0"), []
    if "--show-scope" in command:
        rows = zip(fields[::3], fields[1::3], fields[2::3], strict=False)
        fields = [
            f for scope, *row in rows if scope in ("system", "global", "command") for f in row
        ]
    for origin, row in zip(fields[::2], fields[1::2], strict=False):
        (kind, _, file), (key, newline, value) = origin.partition(":"), row.partition("\n")
        path = os.path.join(folder, file) if kind == "file" else ""
        settings.append(Setting(key, value, path, bool(newline)))
    return settings, b""
