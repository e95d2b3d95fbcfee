"""Checking that nobody but root can change a path, as the team's files require."""

import errno
import os
import stat

from ..errors import PolicyError

_MAX_LINKS = 40


def check_root_only(path: str) -> None:
    """Refuse a path, existing or not, that an ordinary user could change, also by a symlink."""
    here, pending, links = "/", os.path.abspath(path).split("/")[::-1], 0
    while pending:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        try:
            status = os.lstat(step)
        except FileNotFoundError:
            _require_root(here, os.lstat(here), path, may_be_sticky=False)
            return
        # In a sticky folder, such as /nix/store, others cannot replace what belongs to root.
        _require_root(step, status, path, may_be_sticky=bool(pending))
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            target = os.readlink(step)
            here = "/" if target.startswith("/") else here
            pending += target.split("/")[::-1]


def is_root_only(path: str) -> bool:
    try:
        check_root_only(path)
    except (PolicyError, OSError):
        return False
    return True


def _require_root(step: str, status: os.stat_result, path: str, *, may_be_sticky: bool) -> None:
    mode = status.st_mode
    sticky = may_be_sticky and stat.S_ISDIR(mode) and mode & stat.S_ISVTX
    if status.st_uid != 0 or (mode & 0o022 and not stat.S_ISLNK(mode) and not sticky):
        raise PolicyError(
            f"the team's files must be writable by root alone, and {step} is not; "
            "`chown root` it, and `chmod go-w` it",
            path,
        )
