"""Reading policy files from disk: the only I/O of this package."""

import os
import stat

from .errors import PolicyError
from .rule import Layer, PolicyFile

MAX_BYTES = 4 * 1024 * 1024


def read_policy(path: str, layer: Layer) -> bytes | None:
    """The file's bytes. None if it is absent, which only a file that was asked for may not be."""
    given = layer is Layer.GIVEN
    try:
        # Only the person may name a pipe, as in `--policy <(...)`: a planted one would hang.
        with open(os.open(path, os.O_RDONLY | (0 if given else os.O_NONBLOCK)), "rb") as file:
            status = os.fstat(file.fileno())
            if not given and not stat.S_ISREG(status.st_mode):
                raise PolicyError("a policy must be an ordinary file", path)
            if layer is Layer.TEAM and (status.st_uid != 0 or status.st_mode & 0o022):
                raise PolicyError("the team's policy must be writable by root alone", path)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        absent = isinstance(error, FileNotFoundError | NotADirectoryError)
        if absent and not given and not os.path.islink(path):
            return None
        raise PolicyError(f"cannot read this policy: {error.strerror}", path) from None
    if len(data) > MAX_BYTES:
        raise PolicyError(f"a policy may be at most {MAX_BYTES >> 20} MiB", path)
    return data


def parse_policy(data: bytes, path: str, layer: Layer) -> PolicyFile:
    from .schema import parse  # pydantic is slow to import, and many calls have no policy file.

    return parse(data, path, layer)


def starter_policy() -> str:
    with open(os.path.join(os.path.dirname(__file__), "starter.yaml"), encoding="utf-8") as file:
        return file.read()
