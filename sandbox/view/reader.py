"""Reading a workspace as a sandbox would show it, without starting one.

Guarantees: it answers only for a plain path of the workspace that no mask would cover, by the view
as it is after the file was opened; and the spec is told of a tracked file before its bytes pass.
For all else it raises `NeedsSandboxError`.
"""

import os
import stat
import threading

from fumehood.rollback.change import ancestors_of
from fumehood.rollback.files import open_file

from ..spec import Spec, within
from .scanner import TreeScanner, View


class NeedsSandboxError(Exception):
    """The path is hidden, replaced or outside the workspace. Only a sandbox shows it rightly."""


class ViewReader:
    """Takes absolute paths. It raises `OSError` as the system call would inside."""

    def __init__(self, scanner: TreeScanner, spec: Spec) -> None:
        self._scanner, self._spec, self._root = scanner, spec, spec.workspace.root
        self._view, self._lock = scanner.view(spec), threading.Lock()

    def view(self) -> View:
        if not self._spec.is_current():
            raise NeedsSandboxError
        with self._lock:
            if self._scanner.events.drain() != self._view.version:
                self._view = self._scanner.later_view(self._spec)
            return self._view

    def resolve(self, path: str) -> str:
        """The real path. It need not exist."""
        real, hidden = os.path.realpath(path), self.view().hidden
        is_elsewhere = self._spec.workspace.git_dir and within(real, f"{self._root}/.git")
        if is_elsewhere or not (within(path, self._root) and within(real, self._root)):
            raise NeedsSandboxError
        if any(p in hidden for each in (path, real) for p in (each, *ancestors_of(each))):
            raise NeedsSandboxError
        return real

    def stat(self, path: str) -> os.stat_result:
        return os.lstat(self.resolve(path))

    def names(self, folder: str) -> dict[str, str]:
        """As `Listing.kinds`, so a hidden name has a capital letter."""
        real = self.resolve(folder)
        if listing := self.view().trees[""].folders.get(real[len(self._root) + 1 :]):
            return listing.kinds
        os.listdir(real)  # It raises what there is to say.
        raise NeedsSandboxError

    def read(self, path: str, most: int, *, is_seen: bool = True) -> bytes:
        """Up to `most` bytes. Without `is_seen`, no model gets them yet."""
        status = os.lstat(real := self.resolve(path))
        above = (os.lstat(p) for p in ancestors_of(real) if within(p, self._root))
        is_open = _allows(status, os.R_OK) and all(_allows(one, os.X_OK) for one in above)
        if not (stat.S_ISREG(status.st_mode) and is_open):
            raise NeedsSandboxError
        with open_file(real) as file:
            data = file.read(most)
            if not self.resolve(path) == real == os.readlink(f"/proc/self/fd/{file.fileno()}"):
                raise NeedsSandboxError
        if is_seen and real in self._spec.tracked():
            self._spec.on_read([real])
        return data


def _allows(status: os.stat_result, right: int) -> bool:
    """Root passes over modes here, and not in a sandbox."""
    return bool(status.st_mode & (right << 6 if status.st_uid == os.geteuid() else right))
