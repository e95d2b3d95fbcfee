"""Putting changes into a workspace, all or nothing.

    1. verify    every path is as the changes expect it
    2. journal   what is about to happen, as `<token>.prepare`
    3. prepare   everything new is written into spools: hidden folders beside its destination
    4. swap      the journal becomes `<token>.swap`; old entries go into the spools, new ones out
    5. commit    the caller records the token: from here on the changes stand
    6. clean     the spools and the journal go

Guarantees: step 4 and its reversal only rename, so a full disk cannot strand them; `recover`
finishes or reverses a landing that was killed anywhere, and may itself be killed anywhere; an
edit that the user made after the kill is kept. The caller holds the lock.
"""

import contextlib
import json
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .change import Change, Entry, Kind, ancestors_of, in_order, is_folder
from .errors import ConflictError, RollbackError
from .flush import Flush
from .manifest import Manifest
from .store import Store
from .tree import WRITE, Tree


class Landing:
    def __init__(self, journals: Path, token: str, manifest: Manifest) -> None:
        self._prepare, self._swap = journals / f"{token}.prepare", journals / f"{token}.swap"
        self._token, self._manifest = token, manifest
        self._changes = sorted(manifest.changes, key=in_order)
        self._shut: dict[str, int] = {}  # Folders on the way that their owner cannot write to.
        self._seen: dict[str, tuple[int, int] | None] = {}
        moving = {c.path for c in self._changes if is_folder(c.before) != is_folder(c.after)}
        # (number, change, the nearest folder above it that stays where it is)
        self._moves = [
            (n, c, next((up for up in ancestors_of(c.path) if up not in moving), ""))
            for n, c in enumerate(self._changes)
            if not (is_folder(c.before) and is_folder(c.after))
        ]
        self._anchors = sorted({anchor for *_, anchor in self._moves})

    def run(self, store: Store, commit: Callable[[], None], committed: Callable[[], bool]) -> None:
        self._verify()
        try:
            self._write_journal()
            with self._tree(landed=False) as tree:
                self._fill_spools(tree, store)
                self._prepare.rename(self._swap)
                self._exchange(tree)
                tree.modes = self._modes(landed=True)
            commit()
        except BaseException:
            self._finish(landed=self._swap.exists() and committed())
            raise
        # The changes stand. If the spools cannot go now, the next command sees to them.
        with contextlib.suppress(OSError):
            self._finish(landed=True)

    @classmethod
    def recover(cls, journal: Path, committed: Callable[[str], bool], here: str) -> None:
        """A failure matters, and is raised, only if it is about the workspace `here`."""
        try:
            document = json.loads(journal.read_bytes())
        except ValueError:
            if journal.suffix == ".swap":
                raise RollbackError(f"the journal {journal} is damaged") from None
            journal.unlink()  # Cut short as it was written, so nothing has happened yet.
            return
        manifest = Manifest.decode(document)
        root = manifest.workspace.root
        if _inode(here) == document["inode"] != _inode(root):  # It has been moved since.
            root = here
            manifest = replace(manifest, workspace=replace(manifest.workspace, root=here))
        landing = cls(journal.parent, journal.stem, manifest)
        landing._shut = document["shut"]
        try:
            if _inode(root) is not None:  # Otherwise the journal waits for it to turn up.
                landing._finish(landed=journal.suffix == ".swap" and committed(journal.stem))
        except (OSError, RollbackError) as error:
            if f"{here}/".startswith(f"{root}/") or f"{root}/".startswith(f"{here}/"):
                message = f"an apply in {root} was cut short, and cannot be put right yet: {error}"
                raise RollbackError(f"{message}. Mend that, and run any command there") from error

    def _verify(self) -> None:
        with Tree(self._manifest.workspace) as tree:
            if tree.folder("") is None:
                raise RollbackError(f"the workspace {self._manifest.workspace.root} is gone")
            paths = {change.path for change in self._changes}
            moved = [c.path for c in self._changes if not self._as_expected(tree, c, paths)]
            for path in sorted({"", *(up for p in paths for up in ancestors_of(p))} - paths):
                fd = tree.folder(path)
                if fd is None:
                    moved.append(path)
                elif (mode := tree.modes.get(path, os.fstat(fd).st_mode & 0o7777)) & WRITE != WRITE:
                    self._shut[path] = mode
        if moved:
            raise ConflictError(moved)

    def _as_expected(self, tree: Tree, change: Change, paths: set[str]) -> bool:
        self._seen[change.path] = _identity(tree.status(change.path))
        if tree.entry(change.path) != change.before:
            return False
        removes_folder = is_folder(change.before) and not is_folder(change.after)
        return not removes_folder or paths.issuperset(tree.children(change.path))

    def _write_journal(self) -> None:
        with self._prepare.open("wb") as journal:
            inode = _inode(self._manifest.workspace.root)
            journal.write(self._manifest.encode(shut=self._shut, inode=inode))
            journal.flush()
            os.fsync(journal.fileno())

    def _modes(self, *, landed: bool) -> dict[str, int]:
        sides = ((c.path, c.after if landed else c.before) for c in self._changes)
        return self._shut | {path: e.mode for path, e in sides if e and is_folder(e)}

    def _tree(self, *, landed: bool) -> Tree:
        tree = Tree(self._manifest.workspace, WRITE)
        tree.modes = self._modes(landed=landed)
        return tree

    def _fill_spools(self, tree: Tree, store: Store) -> None:
        for anchor in self._anchors:
            fd, name = tree.place(self._spool_in(anchor))
            os.mkdir(name, 0o700, dir_fd=fd)
            with open(os.open(f"{name}/.gitignore", _NEW, 0o600, dir_fd=fd), "wb") as ignore:
                ignore.write(b"*\n")
        with Flush() as flush:
            for number, change, anchor in self._moves:
                if change.after:
                    spool, new, _ = self._slots(tree, number, anchor)
                    _make(change.after, new, spool, store, flush, _xattrs(tree, change))
                    _keep_owner(change, new, spool)

    def _spool_in(self, anchor: str) -> str:
        return os.path.join(anchor, f".fumehood-apply-{self._token}")

    def _slots(self, tree: Tree, number: int, anchor: str) -> tuple[int, str, str]:
        fd, spool = tree.place(self._spool_in(anchor))
        return fd, f"{spool}/{number}.new", f"{spool}/{number}.old"

    def _exchange(self, tree: Tree) -> None:
        for number, change, anchor in reversed(self._moves):
            if change.before and not _replaces_in_place(change):
                fd, name = self._untouched(tree, change.path)
                if is_folder(change.before) and tree.children(change.path):
                    raise ConflictError([change.path])
                spool, _, old = self._slots(tree, number, anchor)
                os.rename(name, old, src_dir_fd=fd, dst_dir_fd=spool)
                tree.forget(change.path)
                self._seen[change.path] = None
        for number, change, anchor in self._moves:
            if change.after:
                fd, name = self._untouched(tree, change.path)
                spool, new, old = self._slots(tree, number, anchor)
                if _replaces_in_place(change):
                    try:  # With a second link, the path is never missing, not even for a moment.
                        os.link(name, old, src_dir_fd=fd, dst_dir_fd=spool, follow_symlinks=False)
                    except OSError:
                        os.rename(name, old, src_dir_fd=fd, dst_dir_fd=spool)
                os.rename(new, name, src_dir_fd=spool, dst_dir_fd=fd)

    def _untouched(self, tree: Tree, path: str) -> tuple[int, str]:
        if _identity(tree.status(path)) != self._seen[path]:
            raise ConflictError([path])
        return tree.place(path)

    def _finish(self, *, landed: bool) -> None:
        with self._tree(landed=landed) as tree:
            if not landed and self._swap.exists():
                wanted, tree.modes = tree.modes, {}
                self._reverse(tree)
                tree.modes |= wanted
                self._swap.rename(self._prepare)
            for anchor in self._anchors:
                self._remove_spool(tree, self._spool_in(anchor))
        self._prepare.unlink(missing_ok=True)
        self._swap.unlink(missing_ok=True)

    def _reverse(self, tree: Tree) -> None:
        moves = [m for m in self._moves if tree.status(self._spool_in(m[2]))]
        for number, change, anchor in reversed(moves):
            spool, new, _ = self._slots(tree, number, anchor)
            if change.after and not _exists(new, spool) and _is_ours(tree, change):
                fd, name = tree.place(change.path)
                (os.rmdir if is_folder(change.after) else os.unlink)(name, dir_fd=fd)
                tree.forget(change.path)
                tree.modes.pop(change.path, None)
        for number, change, anchor in moves:
            spool, _, old = self._slots(tree, number, anchor)
            if not _exists(old, spool) or (now := tree.entry(change.path)) == change.before:
                continue
            if now is None and tree.folder(change.path.rpartition("/")[0]) is not None:
                fd, name = tree.place(change.path)
            else:  # The user has put something of their own there since. Both are kept.
                fd, name = spool, f"{change.path.rpartition('/')[2][:100]}.before-{self._token}"
                name += f"-{number}"
            os.rename(old, name, src_dir_fd=spool, dst_dir_fd=fd)

    @staticmethod
    def _remove_spool(tree: Tree, spool: str) -> None:
        if tree.folder(spool) is None:
            return
        for path in sorted(tree.children(spool), reverse=True):  # .gitignore goes last.
            fd, name = tree.place(path)
            try:
                os.unlink(name, dir_fd=fd)
            except IsADirectoryError:
                os.rmdir(name, dir_fd=fd)
        fd, name = tree.place(spool)
        os.rmdir(name, dir_fd=fd)
        tree.forget(spool)


_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


def _inode(folder: str) -> int | None:
    return os.lstat(folder).st_ino if os.path.isdir(folder) and not os.path.islink(folder) else None


def _identity(status: os.stat_result | None) -> tuple[int, int] | None:
    if status is None:
        return None
    # A folder's time moves as its content is swapped out.
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns


def _replaces_in_place(change: Change) -> bool:
    return all(entry and not is_folder(entry) for entry in (change.before, change.after))


def _exists(name: str, fd: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False)


def _is_ours(tree: Tree, change: Change) -> bool:
    now = tree.entry(change.path)
    if is_folder(change.after):
        return is_folder(now) and not tree.children(change.path)
    return now == change.after


def _xattrs(tree: Tree, change: Change) -> dict[str, bytes]:
    """The access list and the user's attributes of a file that is being replaced."""
    if change.before and change.before.kind is Kind.FILE:
        with contextlib.suppress(OSError), tree.open(change.path) as old:
            names = os.listxattr(old.fileno())
            kept = (n for n in names if n.startswith(("user.", "system.posix_acl_access")))
            return {name: os.getxattr(old.fileno(), name) for name in kept}
    return {}


def _make(
    entry: Entry, name: str, fd: int, store: Store, flush: Flush, xattrs: dict[str, bytes]
) -> None:
    if entry.kind is Kind.FOLDER:
        os.mkdir(name, 0o700, dir_fd=fd)
    elif entry.kind is Kind.LINK:
        os.symlink(entry.content, name, dir_fd=fd)
    elif entry.kind is Kind.FILE:
        with open(os.open(name, _NEW, 0o600, dir_fd=fd), "wb") as file:
            file.writelines(store.chunks(entry.content))
            file.flush()
            for key, value in xattrs.items():
                os.setxattr(file.fileno(), key, value)
            os.fchmod(file.fileno(), entry.mode)
            if entry.mtime_ns is not None:
                os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))
            flush.add(file.fileno())
    else:
        raise RollbackError("a socket, FIFO or device is never made in a workspace")


def _keep_owner(change: Change, name: str, fd: int) -> None:
    after = change.after
    owner = (after and after.owner) or (change.before and change.before.owner)
    status = os.lstat(name, dir_fd=fd)
    if after and owner and owner != (status.st_uid, status.st_gid):
        with contextlib.suppress(PermissionError):  # Only root may give a file away.
            os.chown(
                name,
                owner[0] if os.geteuid() == 0 else -1,
                owner[1],
                dir_fd=fd,
                follow_symlinks=False,
            )
            if after.mode & 0o6000:  # A change of owner clears these bits.
                os.chmod(name, after.mode, dir_fd=fd)
