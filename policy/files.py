"""Reading policy files from disk.

Guarantees: a file of the team's is read only if nobody but root could have written, replaced or
removed it; and a `Source` never gives content that its file no longer has.
"""

import errno
import os
import stat
import time

from .errors import PolicyError
from .rule import Layer, PolicyFile

MAX_BYTES = 4 * 1024 * 1024
STARTERS = ("starter", "standard", "strict", "ci")
_MAX_LINKS = 40
_SETTLED_NS = 3 * 10**9  # The coarsest file times in use step by two seconds.


class Source:
    """A file that is looked at for every call, and read again only if it may have changed."""

    def __init__(self, path: str, layer: Layer, limit: int = MAX_BYTES) -> None:
        self.path, self.layer, self._limit = path, layer, limit
        self._last: tuple[tuple[int, ...], bytes] = (), b""

    def read(self) -> bytes | None:
        """None if it is absent, which only a file that was asked for may not be."""
        path, given = self.path, self.layer is Layer.GIVEN
        try:
            if self.layer is Layer.TEAM and os.path.lexists(os.path.dirname(path)):
                check_root_only(path)
            # Only the person may name a pipe, as in `--policy <(...)`: a planted one would hang.
            fd = os.open(path, os.O_RDONLY | (0 if given else os.O_NONBLOCK))
            try:
                return self._content(fd)
            finally:
                os.close(fd)
        except OSError as error:
            absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if absent and not given and not self._is_dead_link():
                return None
            raise PolicyError(f"cannot read this policy: {error.strerror}", path) from None

    def _is_dead_link(self) -> bool:
        folder = os.path.dirname(self.path)
        lost = self.layer is Layer.TEAM and os.path.lexists(folder) and not os.path.isdir(folder)
        return lost or os.path.islink(self.path)

    def _content(self, fd: int) -> bytes:
        now, status, (known, last) = time.time_ns(), os.fstat(fd), self._last
        is_file = stat.S_ISREG(status.st_mode)
        if not is_file and self.layer is not Layer.GIVEN:
            raise PolicyError("a policy must be an ordinary file", self.path)
        mark: tuple[int, ...] = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if mark == known:
            return last
        with open(fd, "rb", closefd=False) as file:
            data = file.read(self._limit + 1)
        if len(data) > self._limit:
            raise PolicyError(f"a policy may be at most {self._limit >> 20} MiB", self.path)
        # A second edit within one step of the clock would leave the same mark.
        settled = is_file and status.st_ctime_ns < now - _SETTLED_NS
        data = last if data == last else data
        self._last = mark if settled else (), data
        return data


def check_root_only(path: str) -> None:
    """Refuse a path, there or not, that an ordinary user could change: by way of any link too."""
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


def read_policy(path: str, layer: Layer) -> bytes | None:
    return Source(path, layer).read()


def parse_policy(data: bytes, path: str, layer: Layer) -> PolicyFile:
    from .schema import parse  # pydantic is slow to import, and many calls have no policy file.

    return parse(data, path, layer)


def starter_policy(name: str = "starter", *, team: bool = False) -> str:
    if name not in STARTERS:
        raise PolicyError(f"{name!r} is no starting point; they are {', '.join(STARTERS)}")
    text = _shipped(f"starters/{name}.yaml")
    return text if team else text.replace("\nlock:", "\n# In the team's file only:\n# lock:")


def json_schema() -> str:
    return _shipped("policy.schema.json")


def _shipped(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        return file.read()
