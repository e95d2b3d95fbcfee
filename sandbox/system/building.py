"""Making the copy of a system folder, and removing those that are no longer used."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path

from ..scratch import Scratch, try_lock
from .survey import Entry, Survey

_UNUSED_SECONDS = 24 * 3600


def add_own_files(survey: Survey, etc: str, texts: Mapping[str, str]) -> None:
    """They take the place of the machine's."""
    for name, text in texts.items():
        survey.entries[f"{etc}/{name}"] = Entry(stat.S_IFREG | 0o644, text.encode())
        survey.stamps.pop(f"{etc}/{name}", None)
    if f"{etc}/chromium.d" in survey.entries:
        # Its own sandbox needs namespaces, and gets none. Its updater would raise a question about
        # a host, even with --disable-component-update.
        options = b"--no-sandbox --component-updater=url-source=about:blank"
        flags = b'export CHROMIUM_FLAGS="$CHROMIUM_FLAGS %s"\n' % options
        survey.entries[f"{etc}/chromium.d/fumehood"] = Entry(stat.S_IFREG | 0o644, flags)
    survey.entries[f"{etc}/mtab"] = Entry(stat.S_IFLNK, b"/proc/self/mounts")


def write_copy(cache: Path, top: str, entries: Mapping[str, Entry]) -> str:
    """Returns its name, which is a digest of its content. So a copy is never changed."""
    digest = hashlib.sha256(os.fsencode(top))
    for path, entry in entries.items():
        digest.update(ascii((path, entry.mode, entry.mtime_ns, len(entry.data))).encode())
        digest.update(entry.data)
    copy = cache / f"system-{digest.hexdigest()[:24]}"
    if not copy.exists():
        with contextlib.closing(Scratch(cache)) as scratch:
            draft = f"{scratch.path}/copy"
            os.mkdir(draft)
            for path, entry in entries.items():
                _write(draft + path[len(top) :], entry)
            try:
                os.rename(draft, copy)
            except OSError:
                if not copy.exists():  # Otherwise another process was quicker.
                    raise
    return copy.name


def _write(path: str, entry: Entry) -> None:
    if stat.S_ISDIR(entry.mode):
        os.mkdir(path)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.data, path)
    else:
        with open(path, "xb") as file:
            file.write(entry.data)
            file.flush()
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
            os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))


def remove_unused(cache: Path, replaced: str | None) -> None:
    """A copy that a sandbox has is locked. Any other can be made again."""
    for copy in cache.glob("system-*"):
        with contextlib.suppress(OSError):
            is_old = copy.name == replaced or copy.stat().st_mtime < time.time() - _UNUSED_SECONDS
            if is_old and (lock := try_lock(copy)) is not None:
                with contextlib.closing(Scratch(cache)) as scratch:
                    try:
                        copy.rename(scratch.path / "copy")  # So that nobody finds a part of it.
                    finally:
                        os.close(lock)
