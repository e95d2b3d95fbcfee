"""What is mounted on the host."""

import os
import re
from functools import lru_cache
from typing import NamedTuple


class HostMount(NamedTuple):
    """One row of /proc/self/mountinfo."""

    id: str
    device: str
    top: str
    """The folder of its file system that it shows."""
    point: str
    kind: str
    options: str


def mounts() -> tuple[HostMount, ...]:
    with open("/proc/self/mountinfo", "rb") as table:
        return _parsed(table.read())


@lru_cache(maxsize=1)
def _parsed(table: bytes) -> tuple[HostMount, ...]:
    rows = ([_unescaped(word) for word in line.split(b" ")] for line in table.split(b"\n")[:-1])
    return tuple(HostMount(r[0], r[2], r[3], r[4], r[r.index("-", 6) + 1], r[-1]) for r in rows)


def _unescaped(word: bytes) -> str:
    if b"\\" in word:
        word = re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), word)
    return os.fsdecode(word)


def has_mount_inside(folder: str, points: list[str]) -> bool:
    return f"\0{folder}/" in "\0".join(("", *points))


def is_in_memory(path: str | os.PathLike[str]) -> bool:
    device = os.stat(path).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((m.kind for m in mounts() if m.device == number), "") in ("tmpfs", "ramfs")
