"""Reading policy files from disk.

Guarantees: a file of the team's is read only if nobody but root could have written, replaced or
removed it; and a `PolicyReader` never gives content that its file no longer has.
"""

import os
import stat
import time

from ..errors import PolicyError
from ..rule import Layer, PolicyFile
from .root_only import check_root_only

MAX_BYTES = 4 * 1024 * 1024
STARTERS = ("starter", "standard", "strict", "ci")
_SETTLED_NS = 3 * 10**9  # The coarsest file times in use step by two seconds.


class PolicyReader:
    """Checks a file on every call, and reads it again only if it may have changed."""

    def __init__(self, path: str, layer: Layer, limit: int = MAX_BYTES) -> None:
        self.path, self.layer, self._limit = path, layer, limit
        self._last: tuple[tuple[int, ...], bytes] = (), b""

    def read(self) -> bytes | None:
        """None if it is absent. That is an error only for a file given with `--policy`."""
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


def read_policy(path: str, layer: Layer) -> bytes | None:
    return PolicyReader(path, layer).read()


def parse_policy(data: bytes, path: str, layer: Layer) -> PolicyFile:
    from .parser import parse  # pydantic is slow to import, and many calls have no policy file.

    return parse(data, path, layer)


def starter_policy(name: str = "starter", *, team: bool = False) -> str:
    if name not in STARTERS:
        raise PolicyError(f"{name!r} is no starting point; they are {', '.join(STARTERS)}")
    text = _shipped(f"starters/{name}.yaml")
    return text if team else text.replace("\nlock:", "\n# In the team's file only:\n# lock:")


def json_schema() -> str:
    return _shipped("policy.schema.json")


def _shipped(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), os.pardir, name), encoding="utf-8") as file:
        return file.read()
