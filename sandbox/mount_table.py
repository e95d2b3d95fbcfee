"""What is mounted on the host."""

import os
import re


def _rows() -> list[list[bytes]]:
    with open("/proc/self/mountinfo", "rb") as table:
        return [line.split() for line in table]


def mount_points() -> list[str]:
    joined = b"\0".join(row[4] for row in _rows())
    return os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), joined)).split("\0")


def has_mount_inside(folder: str, points: list[str]) -> bool:
    return any(point.startswith(folder + "/") for point in points)


def is_in_memory(path: str | os.PathLike[str]) -> bool:
    device = os.stat(path).st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    kinds = (row[row.index(b"-", 6) + 1] for row in _rows() if row[2] == number)
    return next(kinds, b"") in (b"tmpfs", b"ramfs")
