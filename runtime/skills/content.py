"""A skill's files: listing them, hashing them, and telling code from auxiliary files."""

import hashlib
import os
import re
import stat
from pathlib import Path

from fumehood.runtime.errors import FumehoodError

MAX_FILES = 50_000
MAX_BYTES = 1 << 30

Listing = tuple[tuple[str, int, int, int], ...]
"""Each path with its mode, size and change time. While this is the same, so is the digest."""


def list_files(folder: Path) -> Listing:
    found: list[tuple[str, int, int, int]] = []
    pending, seen = [""], 0
    while pending:
        below = pending.pop()
        with os.scandir(folder / below) as entries:
            for entry in entries:
                status, path = entry.stat(follow_symlinks=False), below + entry.name
                seen += 1
                if path == ".git" and stat.S_ISDIR(status.st_mode):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    pending.append(path + "/")
                elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found.append((path, status.st_mode, status.st_size, status.st_ctime_ns))
        if seen > MAX_FILES:
            raise FumehoodError(f"{folder}: a skill may have at most {MAX_FILES:,} files")
    if sum(size for _, _, size, _ in found) > MAX_BYTES:
        raise FumehoodError(f"{folder}: a skill may be at most {MAX_BYTES >> 30} GiB")
    return tuple(sorted(found))


def digest_of(folder: Path, listing: Listing) -> str:
    """A digest of every name, symlink target, byte and executable bit."""
    digest = hashlib.sha256()
    for path, mode, _, _ in listing:
        if stat.S_ISLNK(mode):
            kind, content = b"l", hashlib.sha256(os.fsencode(os.readlink(folder / path)))
        else:
            with open(folder / path, "rb") as file:
                kind = b"x" if mode & stat.S_IXUSR else b"f"
                content = hashlib.file_digest(file, "sha256")
        digest.update(kind + os.fsencode(path) + b"\0" + content.digest())
    return f"sha256:{digest.hexdigest()}"


_AUXILIARY = re.compile(
    r"(?i)(?:^|/)(?:assets|templates?|examples?|samples?|references?|docs|tests?|evals|fixtures"
    r"|node_modules|site-packages|\.venv)/"
)


def is_auxiliary(path: str) -> bool:
    """Whether it is a template, example, test or the like, whose dependencies do not count."""
    return _AUXILIARY.search(path) is not None
