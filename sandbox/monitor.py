"""Checking what a running command has read, before any byte of it leaves its sandbox.

An overlay or a mount shows the files that the host makes during a call, and a mask cannot be added
later. So the relay and the proxy call `check` on all that they take from a sandbox.

Guarantees: `check` fails once the command may have opened a hidden file that has no mask, and so do
the checks of the calls that share its home; and before it passes, the spec has been told of each
tracked file that the command may have opened.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fumehood.lazy_regex import lazy_regex

from .errors import SandboxError
from .spec import Spec, within
from .stage.outside import remove_changed
from .stage.overlay import Overlay
from .view.scanner import TreeScanner, View
from .view.snapshot import join
from .view.watcher import NewFile
from .warm_pool import PreparedSandbox

MAX_TRACKED_FOLDERS = 1000
"""Tracked files in further folders count as opened."""
_TOP_FOLDERS = 50
_TOOL_FOLDER = lazy_regex(r"\..*|node_modules|__pycache__|venv|target")
_REST = 20  # Between periodic scans, in multiples of the time that the last one took.


class ReadMonitor:
    """For one call. Its methods may be called from any thread."""

    def __init__(
        self, scanner: TreeScanner, spec: Spec, view: View, prepared: PreparedSandbox
    ) -> None:
        self._scanner, self._spec, self._view = scanner, spec, view
        self._sandbox, self._area = prepared.sandbox, prepared.area
        self._version, self._next_scan, self._lock = view.version, 0.0, threading.Lock()
        self._new_files = deque[NewFile]()
        self._suspects = {
            p: p for p in spec.guarded if view.kind(p) == "f" and p not in view.hidden
        }
        """Paths that have held hidden content with no mask, each with its hidden name."""
        self._tracked, self._unread = set[str](), set[str]()
        self._track(view)
        tracked = sorted(set(map(_folder_of, (*self._unread, *self._suspects))), key=len)
        self._folders = {*tracked[:MAX_TRACKED_FOLDERS], *self._likely_folders()}
        self._neighbours: list[ReadMonitor] = []
        self.exposed: str | None = None
        """The hidden path that the command may have read."""

    def _track(self, view: View) -> None:
        paths = set(self._spec.tracked()) - self._tracked
        if new := {path for path in paths if view.kind(path) == "f" and path not in view.hidden}:
            self._tracked |= new
            self._unread |= new
        self._untracked = -1  # How many watches had been lost when `_unread` was last searched.

    def _likely_folders(self) -> Iterator[str]:
        """Where people save secrets. There, a command that leaves the new file alone goes on."""
        if self._area.plan.strategy.stage == "overlay":
            tree = self._view.trees[""]
            folders = [""]
            for folder in folders:  # Breadth first.
                below = tree.folders[folder].of_kind("d") if folder in tree.folders else ()
                own = (join(folder, name) for name in below if not _TOOL_FOLDER.fullmatch(name))
                folders += islice(own, _TOP_FOLDERS - len(folders))
                yield os.path.join(tree.root, folder, "")
            yield from (_folder_of(f"{tree.root}/{p}") for p in self._view.hidden_in(tree.root))

    @property
    def watched(self) -> list[str]:
        return [*sorted(self._folders), *self._area.watched]

    @contextlib.contextmanager
    def active(self, running: dict[Path, list["ReadMonitor"]]) -> Iterator[None]:
        """Lasts until the sandbox is dead. `running` has the other calls, by their homes."""
        self._neighbours = running.setdefault(self._spec.home, [])
        self._neighbours.append(self)
        try:
            with self._scanner.events.listening(self._new_files.append):
                try:
                    yield
                finally:
                    self.check()
        finally:
            if self.exposed:  # A later call must not find a copy.
                for folder in (self._spec.home, self._spec.tmp):
                    remove_changed(folder, self._view.began_ns)
                for neighbour in self._neighbours:
                    neighbour.exposed = neighbour.exposed or self.exposed
            self._neighbours.remove(self)

    def check(self, *, periodic: bool = False) -> bool:
        """Whether what has been taken from the sandbox so far may be passed on."""
        for monitor in (self, *(m for m in list(self._neighbours) if m is not self)):
            self.exposed = self.exposed or monitor.find_exposed(periodic=periodic)
        return self.exposed is None

    def find_exposed(self, *, periodic: bool) -> str | None:
        with self._lock:
            if self.exposed is None:
                self._find_suspects(periodic)
                self._report_tracked()
                self.exposed = next(
                    (name for path, name in self._suspects.items() if self._may_have_read(path)),
                    None,
                )
            return self.exposed

    def _report_tracked(self) -> None:
        opens = self._sandbox.opens()
        read = self._unread & opens.paths
        if self._untracked != (untracked := len(opens.untracked)):
            watched, self._untracked = self._folders - opens.untracked, untracked
            read |= {path for path in self._unread if _folder_of(path) not in watched}
        if read:
            self._spec.on_read(read)
            self._unread -= read

    def _find_suspects(self, periodic: bool) -> None:
        version, began = self._scanner.events.drain(), time.monotonic()
        while self._new_files:  # These may be gone before a scan could find them.
            path, earlier = self._new_files.popleft()
            is_hidden = self._spec.read_access.hides(
                path, is_folder=False, on_purpose=True, toolchain=False
            )
            if is_hidden or path in self._view.hidden:
                for name in filter(None, (path, earlier)):
                    self._suspect(name, path)
        if version == self._version or (periodic and began < self._next_scan):
            return
        try:
            view = self._view if self._has_moved() else self._scanner.later_view(self._spec)
        except (OSError, SandboxError):
            hidden = self._view.hidden if self._has_moved() else {self._spec.workspace.root: True}
        else:
            hidden = view.hidden
            if self._area.plan.strategy.stage == "overlay" or self._spec.service:
                self._track(view)
        for path in hidden.keys() - self._view.hidden.keys():
            self._suspect(f"{path}/" if hidden[path] else path, path)
        self._version, self._next_scan = version, began + (time.monotonic() - began) * _REST

    def _has_moved(self) -> bool:
        """The workspace can then not be scanned. Its events still come, under its former path."""
        tree = self._view.trees[""]
        with contextlib.suppress(OSError):
            return os.lstat(tree.root).st_ino != tree.folders[""].inode
        return True

    def _suspect(self, path: str, hidden_name: str) -> None:
        """Unless a mask covers it, or the sandbox has a copy of its folder from before."""
        view, is_overlay = self._view, self._area.plan.strategy.stage == "overlay"
        if any(within(path, tree.root) for tree in view.trees.values()):
            is_visible = is_overlay and (path not in view.hidden or self._in_mount(path))
        else:  # A mask on a bind mount goes away with the file that it was put on.
            is_visible = self._in_mount(path) and self._area.plan.strategy.stage != "copy"
        if is_visible:
            self._suspects.setdefault(path, hidden_name)

    def _in_mount(self, path: str) -> bool:
        return any(within(path, mount.path) for mount in self._view.mounts)

    def _may_have_read(self, path: str) -> bool:
        stage, root = self._area.stages[""], self._spec.workspace.root
        is_watched = _folder_of(path) in self._folders and not path.endswith("/")
        if not is_watched or not within(path, root) or self._in_mount(path):
            return True
        is_copied_up = isinstance(stage, Overlay) and stage.has_touched(path[len(root) + 1 :])
        return is_copied_up or self._sandbox.opens().may_have(path)


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]
