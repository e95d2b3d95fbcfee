"""Updating a mirror from a container's copy of it. The container's replies are hostile input.

The copy is listed before the command and after it. A file is fetched unless it has the same inode
and change time, under the same names, in both lists.

Guarantees: nothing is written but below the mirror's own real folders; what is as it was is left
untouched, so the mirror tells changes as it always does; and nothing is removed until the whole
copy has been listed, since what the list lacks is taken as deleted.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path

from fumehood.rollback.files import Xattrs, read_xattrs, write_xattrs

from ..errors import SandboxError
from ..scratch import open_folder, remove
from ..stage.base import Stage, check_depth, digest
from ..stage.collect import MAX_CHANGES
from ..view.snapshot import join
from .remote_files import RemoteFiles, RemoteStatus, Reply, receive

_MAX_SENT = 100_000_000  # Paths.
_INLINE = 1 << 16
"""Data that a file system may keep without counting blocks for it."""


class Unpacker:
    """Fetches what a call changed in the copy of one stage."""

    def __init__(
        self,
        files: RemoteFiles,
        stage: Stage,
        fixed: Mapping[str, str],
        covered: Collection[str],
        scratch: Path,
        *,
        trusts_times: bool,
    ) -> None:
        """Made before the command runs.

        `fixed` has the paths that other stages mount read-only, with the file sent for each.
        `covered` has the folders on which something else is mounted.
        """
        self._files, self._stage, self._fixed, self._covered = files, stage, fixed, covered
        self._draft, self._root = f"{scratch}/draft", stage.snapshot.root
        sent = self._listed(_MAX_SENT)
        self._most = len(sent) + MAX_CHANGES
        # A write through mmap in memory moves no time, and whole seconds are too coarse to tell.
        self._sent = {
            path: (status.inode, status.ctime_ns)
            for path, status in sent.items()
            if trusts_times and not status.in_memory and status.ctime_ns % 1_000_000_000
        }
        self._room = 0

    def unpack(self, room: int) -> int:
        """Returns the room that is left, which is below 0 if it gave up."""
        self._room, tree = room, self._listed(self._most)
        if ".git" in self._fixed and ".git" not in tree:
            raise _replaced_pointer()
        folders = [p for p, s in tree.items() if stat.S_ISDIR(s.mode) and p not in self._covered]
        changed = [names for names in self._inodes(tree) if not self._is_as_sent(names, tree)]
        files = [names for names in changed if stat.S_ISREG(tree[names[0]].mode)]
        # What may yet prove to be unchanged is counted only once that is known.
        sure = (tree[n[0]] for n in files if not self._looks_alike(n, tree[n[0]]))
        if sum(min(status.allocated, status.size) for status in sure) > room:
            return -1
        for folder in folders:
            self._prepare_folder(folder, tree)
        replies = self._files.read(f"{self._root}/{names[0]}" for names in files)
        for names, reply in zip(files, replies, strict=True):
            self._fetch_file(names, tree[names[0]], reply)
            if self._room < 0:
                return self._room
        for names in changed:
            if not stat.S_ISREG(tree[names[0]].mode):
                self._make_other(names, tree[names[0]])
        self._finish_folders(folders, tree)
        return self._room

    def _listed(self, most: int) -> dict[str, RemoteStatus]:
        """Every path of the copy, each after its folder."""
        tree, level = {"": self._files.status(self._root)}, [""]
        if not stat.S_ISDIR(tree[""].mode):
            raise SandboxError("the container has no workspace")
        while level:
            listings = self._files.listings((f"{self._root}/{path}" for path in level), most)
            found: dict[str, RemoteStatus] = {}
            for folder, listing in zip(level, listings, strict=True):
                found |= {join(folder, name): status for name, status in listing.items()}
                if len(tree) + len(found) > most:
                    raise SandboxError(f"the call changed more than {MAX_CHANGES:,} paths")
            tree |= found
            level = [p for p, s in found.items() if stat.S_ISDIR(s.mode) and p not in self._covered]
            for folder in level:
                check_depth(folder, self._stage.snapshot)
        return tree

    def _inodes(self, tree: Mapping[str, RemoteStatus]) -> list[list[str]]:
        """The names of each inode but a folder's. A fixed file is another one on the host."""
        names: dict[object, list[str]] = {}
        for path, status in tree.items():
            if not stat.S_ISDIR(status.mode):
                inode = path if path in self._fixed else (status.device, status.inode)
                names.setdefault(inode, []).append(path)
        return list(names.values())

    def _is_as_sent(self, names: list[str], tree: Mapping[str, RemoteStatus]) -> bool:
        return all(self._sent.get(p) == (tree[p].inode, tree[p].ctime_ns) for p in names)

    def _place(self, path: str) -> str:
        return f"{self._stage.folder}/{path}".rstrip("/")

    def _sent_as(self, path: str) -> str:
        return self._fixed.get(path) or self._place(path)

    def _looks_alike(self, names: list[str], status: RemoteStatus) -> bool:
        """Whether what was sent under these names is one file of that mode, size and time."""
        try:
            found = [os.lstat(self._sent_as(path)) for path in names]
        except OSError:
            return False
        wanted = (found[0].st_ino, status.mode, status.size, status.mtime_ns)
        is_alike = all((s.st_ino, s.st_mode, s.st_size, s.st_mtime_ns) == wanted for s in found)
        return is_alike and (names[0] in self._fixed or found[0].st_nlink == len(names))

    def _prepare_folder(self, folder: str, tree: Mapping[str, RemoteStatus]) -> None:
        """Afterwards it is a real folder, and has no name that is gone or of another kind."""
        place = self._place(folder)
        with contextlib.suppress(FileExistsError):
            os.mkdir(place, 0o700)
        os.close(open_folder(place))
        with os.scandir(place) as entries:
            kinds = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        for name, is_folder in kinds.items():
            status = tree.get(path := join(folder, name))
            if not status or stat.S_ISDIR(status.mode) != is_folder:
                self._check_replaceable(path)
                remove(self._place(path))

    def _check_replaceable(self, path: str) -> None:
        if path == ".git" and path in self._fixed:
            raise _replaced_pointer()

    def _fetch_file(self, names: list[str], status: RemoteStatus, reply: Reply) -> None:
        is_alike, sent = self._looks_alike(names, status), self._sent_as(names[0])
        remove(self._draft)
        with open(self._draft, "xb") as draft:
            most = status.size if is_alike else self._room + _INLINE
            xattrs = receive(reply, draft.fileno(), status.size, most)
            if is_alike and xattrs == read_xattrs(sent) and digest(sent) == digest(self._draft):
                return
            write_xattrs(draft.fileno(), xattrs)
            self._room -= min(os.fstat(draft.fileno()).st_blocks * 512, status.size)
            os.fchmod(draft.fileno(), stat.S_IMODE(status.mode))
        self._put_draft(names, status)

    def _make_other(self, names: list[str], status: RemoteStatus) -> None:
        sent = self._sent_as(names[0])
        remove(self._draft)
        if not stat.S_ISLNK(status.mode):
            os.mkfifo(self._draft)  # It stands for any special file: none of them lands.
        elif self._looks_alike(names, status) and os.readlink(sent) == status.target:
            return
        else:
            os.symlink(status.target, self._draft)
        self._put_draft(names, status)

    def _put_draft(self, names: list[str], status: RemoteStatus) -> None:
        os.utime(self._draft, ns=(status.atime_ns, status.mtime_ns), follow_symlinks=False)
        for path in names:
            self._check_replaceable(path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._place(path))  # Never a folder, which a symlink would then replace.
        os.rename(self._draft, first := self._place(names[0]))
        for path in names[1:]:
            os.link(first, self._place(path), follow_symlinks=False)

    def _finish_folders(self, folders: list[str], tree: Mapping[str, RemoteStatus]) -> None:
        changed = [folder for folder in folders if not self._is_as_sent([folder], tree)]
        replies = self._files.read(f"{self._root}/{folder}" for folder in changed)
        xattrs: dict[str, Xattrs] = dict(zip(changed, map(receive, replies), strict=True))
        for folder in reversed(folders):
            place, status = self._place(folder), tree[folder]
            if folder in xattrs:
                write_xattrs(place, xattrs[folder])
            now = os.lstat(place)
            if now.st_mtime_ns != status.mtime_ns or folder in xattrs:
                os.utime(place, ns=(status.atime_ns, status.mtime_ns))
            if now.st_mode != status.mode:
                os.chmod(place, stat.S_IMODE(status.mode))


def _replaced_pointer() -> SandboxError:
    return SandboxError("the call changed .git, which in this working tree only points elsewhere")
