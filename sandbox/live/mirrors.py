"""The mirrors of one running command: edits go in, and finished writes come out.

Guarantees: once `close` returns, nothing here touches a mirror.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ..errors import SandboxError
from ..git.above import ABOVE
from ..scratch import Scratch
from ..spec import Spec
from ..stage.area import StagingArea
from ..stage.mirror import Mirror
from ..view.scanner import View
from .ledger import Ledger
from .mirror_sync import MirrorSync
from .writes import Batch, BatchMaker, CheckGit

_SWEEP_SECONDS = 1
_REST = 20  # Looking at every file takes at most one part in this many of the time.


class LiveMirrors:
    """Made before the command starts. Its methods may be called from any thread."""

    def __init__(
        self,
        spec: Spec,
        area: StagingArea,
        first: View,
        rescan: Callable[[], View],
        check_git: CheckGit,
    ) -> None:
        self._spec, self._area, self._first = spec, area, first
        self._rescan, self._check_git = rescan, check_git
        self.follows = area.plan.strategy.stage == "mirror"
        """False if the command has a copy on another machine, which is read once it has ended."""
        mirrors = {p: stage for p, stage in area.stages.items() if isinstance(stage, Mirror)}
        self._ledgers = {p: Ledger(mirror) for p, mirror in mirrors.items() if spec.live}
        self._syncs = {
            prefix: MirrorSync(mirror, self._ledgers.get(prefix))
            for prefix, mirror in mirrors.items()
        }
        self._lock, self._next_sweep = threading.RLock(), 0.0
        self._is_open, self.has_ended = True, False
        self.may_leave: Callable[[], bool] = lambda: False
        """The monitor's check."""
        self._root = os.open(spec.workspace.root, os.O_PATH | os.O_DIRECTORY)

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            os.close(self._root)
            for sync in self._syncs.values():
                sync.watch.close()
            for ledger in self._ledgers.values():
                ledger.scan.watch.close()

    def end(self) -> None:
        """The sandbox is dead, and has passed the monitor's last check."""
        with self._lock:
            self.has_ended, self.may_leave = True, lambda: True
            for ledger in self._ledgers.values():
                ledger.refresh(whole=True)
                while ledger.scan.open_up():
                    ledger.refresh(whole=True)

    @property
    def edits(self) -> int:
        """Grows whenever an edit of the host's goes in."""
        return sum(sync.edits for sync in self._syncs.values())

    def follow(self, *, periodic: bool) -> bool:
        """Look at both sides, and copy the host's edits. Returns whether the host has changed.

        Unless it is `periodic`, no change is left for later for want of an inotify watch.
        """
        with self._lock:
            if not self._is_open or not self.follows or self.has_ended:
                return False
            began, watches = time.monotonic(), [sync.watch for sync in self._syncs.values()]
            watches += [ledger.scan.watch for ledger in self._ledgers.values()]
            is_blind = not periodic and not all(watch.is_whole for watch in watches)
            whole = is_blind or began >= self._next_sweep
            for sync in self._syncs.values() if whole else ():
                sync.dirty = None
            self._refresh(whole=whole)
            if has_news := self._sync():
                self._sync()  # A new folder, or the rest of a database, takes a second look.
                self._refresh(whole=False)
            if whole:
                self._next_sweep = began + max(_SWEEP_SECONDS, (time.monotonic() - began) * _REST)
            return has_news

    def _place(self) -> str:
        if not os.fstat(self._root).st_nlink:
            raise SandboxError("the workspace was removed")
        return os.readlink(f"/proc/self/fd/{self._root}")

    def _view(self) -> View:
        """Another project may have taken the workspace's name, even during the scan."""
        self._check_place()
        view = self._rescan()
        self._check_place()
        return view

    def _check_place(self) -> None:
        if (place := self._place()) != self._spec.workspace.root:
            raise SandboxError(f"the workspace was moved to {place}")

    def _refresh(self, *, whole: bool) -> None:
        for prefix, ledger in self._ledgers.items():
            ledger.refresh(whole=whole)
            if prefix == ABOVE:  # It never lands, so it keeps no edit waiting.
                for path in list(ledger.pending):
                    ledger.settle(path, ledger.scan.versions.get(path))

    def _sync(self) -> bool:
        if not (behind := {p: sync for p, sync in self._syncs.items() if sync.has_news()}):
            return False
        view = self._view()
        if not self._spec.is_current():  # After the scan, so that it covers all that was found.
            return False
        for prefix, sync in behind.items():
            if tree := view.trees.get(prefix):
                with contextlib.suppress(OSError):  # It keeps the older files until next time.
                    sync.sync(tree, view.hidden_in(tree.root))
        return True

    def _collected(self) -> Iterator[tuple[str, Ledger]]:
        return ((prefix, ledger) for prefix, ledger in self._ledgers.items() if prefix != ABOVE)

    def pending(self) -> dict[str, float]:
        """The paths with a change that is not dealt with, each with the time of its last."""
        with self._lock:
            return {
                p + path: at for p, own in self._collected() for path, at in own.pending.items()
            }

    def contested(self) -> set[str]:
        """Those of them that the host has edited too."""
        with self._lock:
            return {p + path for p, ledger in self._collected() for path in ledger.contested}

    def unlisted(self) -> list[str]:
        """The folders that lie too deep to be searched."""
        with self._lock:
            return sorted(p + path for p, own in self._collected() for path in own.scan.unlisted)

    def sent(self) -> set[str]:
        """The paths that were held, and that no edit of the host's has replaced since."""
        with self._lock:
            return {p + path for p, ledger in self._collected() for path in ledger.sent}

    def reopen(self, paths: Collection[str]) -> None:
        """Their changes are pending again, unless they have landed."""
        with self._lock:
            for prefix, ledger in self._collected():
                for path in (path for path in paths if path.startswith(prefix)):
                    ledger.reopen(path.removeprefix(prefix))

    @contextlib.contextmanager
    def finished(self, due: Collection[str]) -> Iterator[Batch | None]:
        """Those of these paths that are complete, if any. No edit goes in during the block."""
        with self._lock:
            if not self._is_open:
                yield None
                return
            mirrors = {p: (self._syncs[p], ledger) for p, ledger in self._ledgers.items()}
            spec, view, first = self._spec, self._first, self._first
            if self.has_ended and (root := self._place()) != spec.workspace.root:
                # The policy has no view of it there. All that has changed since is a conflict.
                spec = replace(spec, workspace=replace(spec.workspace, root=root))
            else:
                view = self._view()
                for prefix, (sync, _) in mirrors.items():
                    sync.adopt_landed(tree := view.trees[prefix], view.hidden_in(tree.root))
            with contextlib.closing(Scratch(self._area.plan.scratch_parent)) as scratch:
                maker = BatchMaker(spec, self._area, view, mirrors, str(scratch.path))
                maker.copy(due, has_ended=self.has_ended)
                if not (maker.batch.units or self.has_ended) or not self.may_leave():
                    yield None
                    return
                maker.compare(first, self._check_git)
                try:
                    yield maker.batch
                finally:
                    maker.record()
