"""What the host's git is set to do in a folder. Listing settings runs nothing."""

import os
import subprocess

from fumehood.frozen import frozen

_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_CONFIG")


@frozen
class Setting:
    key: str
    value: str
    file: str


def git_settings(git: str, folder: str) -> list[Setting] | None:
    """In the order that git reads them; None if it cannot."""
    environment = {k: v for k, v in os.environ.items() if k not in _ELSEWHERE} | {"LC_ALL": "C"}
    command = [git, "-c", "safe.directory=*", "config", "--list", "--show-origin", "-z"]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
        )
    except subprocess.TimeoutExpired:
        return None
    if done.returncode != 0:
        no_repository = b"not a git repository" in done.stderr or b"gitfile" in done.stderr
        return git_settings(git, "/") if no_repository and folder != "/" else None
    fields = os.fsdecode(done.stdout).split("\0")
    return [
        Setting(key, value, os.path.join(folder, origin.removeprefix("file:")))
        for origin, row in zip(fields[::2], fields[1::2], strict=False)
        for key, _, value in [row.partition("\n")]
    ]
