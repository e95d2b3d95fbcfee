"""Copies of what calls wrote outside the workspace, for their user to pick up.

Guarantees: a copy is a regular file of mode 600, in folders of our own making, so nothing in it
is a symlink, can be run, or makes a git repository; and one workspace's copies never evict
another's.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path

from ..errors import SandboxError
from ..scratch import remove
from ..spec import HOME, Written

KEPT_DAYS = 7
MAX_KEPT = 1 << 30
"""Bytes, for each workspace. The oldest copies make room for new ones."""
MAX_KEPT_FILES = 10_000
"""For each call."""
_FOLDER = "outside"
_BLOCK = 4096
_LEAST_COST = 1 << 20  # Of one call's copies, which bounds how many folders there are.


def keep_files(
    state: Path, workspace: str, call: str, writes: Iterable[Written]
) -> dict[str, Path]:
    """Copy what fits, smallest first. Returns the copy of each path that has one."""
    prefix = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:8]
    top = state / _FOLDER / f"{prefix}-{call}"
    files = sorted((w for w in writes if stat.S_ISREG(w.entry.mode)), key=_data_size)
    copies, folders, used = {}, set[Path](), 0
    for file in files[:MAX_KEPT_FILES]:
        copy = top / _name_of(file.path)
        new_folders = () if copy.parent in folders else set(copy.parents) - folders
        if used + _data_size(file) + _BLOCK * (1 + len(new_folders)) > MAX_KEPT:
            break
        folders.update(new_folders)
        used += _BLOCK * (1 + len(new_folders))
        with contextlib.suppress(OSError, SandboxError):  # Then it is told as not kept.
            used += _copy(file, copy, MAX_KEPT - used)
            copies[file.path] = copy
    if folders:
        with contextlib.suppress(OSError):
            (top / "size").write_text(str(max(used, _LEAST_COST)))
            _evict(top, prefix)
    return copies


def _data_size(file: Written) -> int:
    return min(file.entry.size, file.entry.allocated)


def _name_of(path: str) -> str:
    """git would obey the settings in a `.git`, or beside a `HEAD`, once someone went there."""
    path = f"/home{path.removeprefix(HOME)}" if path.startswith(f"{HOME}/") else path
    names = path.split("/")[1:]
    return "/".join(f"{n}.kept" if n.lower() in (".git", "head") else n for n in names)


def _copy(file: Written, copy: Path, room: int) -> int:
    copy.parent.mkdir(parents=True, exist_ok=True)
    fd = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        file.folder.copy(file.path, fd, room)
        status = os.fstat(fd)
        return min(status.st_size, status.st_blocks * 512)
    except BaseException:
        copy.unlink()
        raise
    finally:
        os.close(fd)


def _evict(newest: Path, prefix: str) -> None:
    sizes = []
    for record in newest.parent.glob(f"{prefix}-*/size"):
        with contextlib.suppress(OSError, ValueError):
            age = (record.parent != newest, -record.stat().st_mtime_ns)
            sizes.append((age, int(record.read_text()), record.parent))
    total = 0
    for _, size, folder in sorted(sizes):
        total += size
        if total > MAX_KEPT and folder != newest:
            remove(folder)


def forget_kept_files(state: Path, seconds: float = KEPT_DAYS * 86400) -> None:
    """Remove the copies that are older than that, in every workspace."""
    oldest = time.time() - min(seconds, KEPT_DAYS * 86400)
    with contextlib.suppress(OSError), os.scandir(state / _FOLDER) as folders:
        for folder in folders:
            with contextlib.suppress(OSError):
                if folder.stat(follow_symlinks=False).st_mtime <= oldest:
                    remove(folder.path)
