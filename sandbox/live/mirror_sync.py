"""Copying the host's edits into the mirror of a running command.

Guarantees: a hidden file is never copied; nothing is written but through folder descriptors that
were opened without following a link, so the command cannot lead a write out of its mirror; and,
with a ledger, no pending change is overwritten, and none that has landed comes back as an edit.
"""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from fumehood.rollback.change import ancestors_of
from fumehood.rollback.files import (
    copy_data,
    has_writer,
    open_file,
    permitted,
    read_xattrs,
    write_xattrs,
)

from ..scratch import remove
from ..stage.base import copy_entry, opened
from ..stage.mirror import Mirror, mark
from ..view.snapshot import TreeSnapshot, join
from .folder_watch import FolderWatch
from .ledger import Ledger, fingerprint
from .mirror_scan import FOLDER_FLAGS, Version, folder_below, status_in, version_in
from .units import database_files

_MAX_SOURCE = 1 << 20
_UNKNOWN, _OUTDATED = Version(0), [0, 0]


class MirrorSync:
    """Updates one mirror. Without a ledger, the host's edit replaces what the command wrote."""

    def __init__(self, mirror: Mirror, ledger: Ledger | None) -> None:
        self._root, self._draft = mirror.folder, f"{mirror.folder}-incoming"
        self._ledger, self.watch = ledger, FolderWatch()
        self.origins = mirror.origins()
        """For each file of the mirror, the mark of the host's that it was last in step with."""
        self._folders = {path: listing.mode for path, listing in mirror.snapshot.folders.items()}
        # These share an inode with another name, which may no longer be so on the host.
        names = Counter(map(tuple, self.origins.values()))
        self._linked = {path for path, origin in self.origins.items() if names[tuple(origin)] > 1}
        self.dirty: set[str] | None = None
        """The host's folders that have to be looked at; None for all."""
        self.edits = 0
        """How many paths it has updated."""

    def has_news(self) -> bool:
        """Called before the snapshot for `sync` is taken."""
        changed = self.watch.changed()
        self.dirty = None if changed is None or self.dirty is None else self.dirty | changed
        return self.dirty != set()

    def sync(self, snapshot: TreeSnapshot, hidden: Mapping[str, bool]) -> None:
        dirty, self.dirty = self.dirty, set()
        shown: dict[str, list[str]] = {}
        for folder, listing in snapshot.folders.items():
            if not folder or (folder not in hidden and folder.rpartition("/")[0] in shown):
                paths = (join(folder, name) for name, kind in listing.kinds.items() if kind in "fl")
                shown[folder] = [path for path in paths if path not in hidden]
        sent = self.adopt_landed(snapshot, hidden)
        for path in set(self.origins).difference(*shown.values()):
            if path not in sent:
                self._remove(path, is_forced=_is_hidden(path, hidden))
        for path in sorted(
            self._folders.keys() - shown.keys() - hidden.keys() - sent, reverse=True
        ):
            self._remove(path, is_forced=True)
        for folder, files in shown.items():
            listing = snapshot.folders[folder]
            is_other = self._folders.get(folder) != listing.mode
            if is_other and folder not in sent:
                self._update_folder(folder, listing.mode)
            if is_other or dirty is None or folder in dirty:
                with opened(f"{snapshot.root}/{folder}", listing.inode) as host:
                    if host is None:
                        continue
                    if self.watch.add(folder, host):
                        self.dirty.add(folder)  # A name may have come since the snapshot.
                    for path in (path for path in files if path not in sent):
                        self._update(path, host)

    def adopt_landed(self, snapshot: TreeSnapshot, hidden: Mapping[str, bool]) -> set[str]:
        """Returns the paths that may yet land. They could do so during this round."""
        if (ledger := self._ledger) is None:
            return set()
        for path, versions in list(ledger.sent.items()):
            if _is_hidden(path, hidden):
                ledger.agree(path, list(versions.values())[-1])
                continue
            with contextlib.suppress(OSError):
                self._adopt(path, snapshot, ledger)
        return set(ledger.sent)

    def _adopt(self, path: str, snapshot: TreeSnapshot, ledger: Ledger) -> None:
        """If the host's path has changed, that is the landing, or else an edit."""
        place, kind = f"{snapshot.root}/{path}", snapshot.kind(path)
        status = os.lstat(place) if kind else None
        origin = mark(status) if status and kind != "d" else None
        mode = snapshot.folders[path].mode if kind == "d" and path in snapshot.folders else None
        if (origin, mode) == (self.origins.get(path), self._folders.get(path)):
            return
        found = fingerprint(place) if kind else None
        if origin and origin != mark(os.lstat(place)):
            return
        versions = ledger.sent.pop(path)
        if found in versions:
            self._forget(path)
            self.origins |= {path: origin} if origin else {}
            self._folders |= {} if mode is None else {path: mode}
            self._linked |= {path} if status and origin and status.st_nlink > 1 else set()
            ledger.agree(path, versions[found])

    def _forget(self, path: str) -> None:
        self.origins.pop(path, None)
        self._folders.pop(path, None)
        self._linked.discard(path)

    def _agree(self, path: str, version: Version | None) -> None:
        self.edits += 1
        if self._ledger:
            self._ledger.agree(path, version)

    def _must_wait(self, path: str, folder: int) -> bool:
        """For an edit of a path that the command has changed too, or of such a database."""
        if (ledger := self._ledger) is None:
            return False
        above, _, name = path.rpartition("/")
        pending = {
            join(above, each)
            for each in database_files(name)
            if ledger.is_pending(join(above, each), version_in(folder, each))
        }
        ledger.contested |= pending
        return bool(pending)

    def _reset_database(self, path: str, folder: int) -> None:
        """Files of a database that the command has changed do not fit the host's new one."""
        ledger, (above, _, name) = self._ledger, path.rpartition("/")
        for each in database_files(name):
            other, version = join(above, each), version_in(folder, each)
            if not ledger or each == name or version == ledger.base.get(other):
                continue
            if other in self.origins:
                self.origins[other] = _OUTDATED
                self.dirty = None if self.dirty is None else self.dirty | {above}
            elif version:
                os.unlink(each, dir_fd=folder)
                version = None
            ledger.agree(other, version)

    def _update(self, path: str, host: int) -> None:
        """After a failure, a later round tries again."""
        folder, _, name = path.rpartition("/")
        with contextlib.suppress(OSError):
            origin = self.origins.get(path)
            if origin == mark(os.lstat(name, dir_fd=host)):
                return
            with self._folder(folder) as target, _writable(target):
                if self._must_wait(path, target):
                    return
                remove(self._draft)
                status = copy_entry(name, host, self._draft)
                if self._must_wait(path, target):  # Copying takes time.
                    return
                self._reset_database(path, target)
                wanted = os.lstat(self._draft)
                is_same_inode = origin is not None and origin[0] == status.st_ino
                if path in self._linked or not _written(name, target, self._draft, is_same_inode):
                    os.rename(self._draft, name, dst_dir_fd=target)
                    self._linked.discard(path)
                self.origins[path], now = mark(status), version_in(target, name)
                # A formatter may have answered the event already.
                is_ours = now and (now.size, now.mtime_ns) == (wanted.st_size, wanted.st_mtime_ns)
                self._agree(path, now if is_ours else _UNKNOWN)

    def _update_folder(self, path: str, mode: int) -> None:
        with contextlib.suppress(OSError), self._folder(path) as fd:
            os.chmod(f"/proc/self/fd/{fd}", mode)
            self._folders[path] = mode
            if path:
                self._agree(path, Version.of(os.fstat(fd)))

    def _remove(self, path: str, *, is_forced: bool) -> None:
        """A folder stays if the command has left something in it."""
        folder, _, name = path.rpartition("/")
        left = None
        with contextlib.suppress(OSError), folder_below(self._root, folder) as fd, _writable(fd):
            if left := version_in(fd, name):
                if not is_forced and self._must_wait(path, fd):
                    return
                self._reset_database(path, fd)
                (os.rmdir if path in self._folders else os.unlink)(name, dir_fd=fd)
                left = None
        self._forget(path)
        self._agree(path, None)
        if left and self._ledger and stat.S_ISDIR(left.mode):
            self._ledger.settle(path, left)

    @contextlib.contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        """It is made if need be, in the place of whatever has its name."""
        fd, reached = os.open(self._root, FOLDER_FLAGS), ""
        try:
            for name in filter(None, path.split("/")):
                reached, status = join(reached, name), status_in(fd, name)
                if not status or not stat.S_ISDIR(status.st_mode):
                    if status and self._must_wait(reached, fd):
                        raise FileExistsError(reached)
                    with _writable(fd):
                        if status:
                            os.unlink(name, dir_fd=fd)
                        os.mkdir(name, dir_fd=fd)
                    self._agree(reached, version_in(fd, name))
                fd, above = os.open(name, FOLDER_FLAGS, dir_fd=fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)


def _is_hidden(path: str, hidden: Mapping[str, bool]) -> bool:
    return path in hidden or any(above in hidden for above in ancestors_of(path))


def _writable(folder: int) -> contextlib.AbstractContextManager[None]:
    return permitted(f"/proc/self/fd/{folder}/.", stat.S_IRWXU)


def _written(name: str, folder: int, draft: str, is_same_inode: bool) -> bool:
    """Write a file as an editor would, which gives the events that watchers expect.

    Text is saved in place, since `node --watch` stops watching a file that is replaced. So is a
    file that the command is writing to. A program or a library may be running, and is replaced.
    """
    wanted, old = os.lstat(draft), status_in(folder, name)
    if not stat.S_ISREG(wanted.st_mode) or (old and not stat.S_ISREG(old.st_mode)):
        return False
    with contextlib.suppress(OSError), open_file(draft) as source:
        is_text = wanted.st_size <= _MAX_SOURCE and b"\0" not in source.read()
        is_source = is_text and (is_same_inode or not wanted.st_mode & 0o111)
        if old and not is_source and not has_writer(name, folder):
            return False
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if old else os.O_CREAT | os.O_EXCL)
        with open(os.open(name, flags, 0o600, dir_fd=folder), "wb") as target:
            if not stat.S_ISREG(os.fstat(fd := target.fileno()).st_mode):
                return False
            if wanted.st_blocks * 512 < wanted.st_size:  # Its holes would keep the old content.
                target.truncate(0)
            copy_data(source.fileno(), fd)
            write_xattrs(fd, read_xattrs(draft))
            os.fchmod(fd, wanted.st_mode)
            os.utime(fd, ns=(wanted.st_atime_ns, wanted.st_mtime_ns))
            return True
    return False
