"""Starting sandboxes ahead of their calls, and closing used ones, in the background.

Guarantees: a pre-started sandbox is used once, and only for a plan equal to its own.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.frozen import frozen

from .backend import Sandbox
from .errors import SandboxError
from .plan import MountPlan, identify_paths
from .process.pipes import is_readable
from .stage.area import StagingArea

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    _Entry = tuple[tuple[MountPlan, object, int], Future["PreparedSandbox | None"]]

_PER_CHAIN = 2  # While one is taken, the next is half made.
_MAX_READY, _BACKLOG = 6, 4
_MAX_HELD = 80  # Folders, each of which takes a descriptor.
_HEAD_START = 0.002  # Seconds in which the call that has just ended has the interpreter to itself.


# A fork of this process would hold a waiting sandbox's stdin open, so none is used after a fork.
_forks: list[None] = []
os.register_at_fork(before=lambda: _forks.append(None))


@frozen
class PreparedSandbox:
    """A started sandbox, with its staging area and the folders held open for it."""

    area: StagingArea
    sandbox: Sandbox
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def close(self) -> None:
        with self.held, contextlib.closing(self.area):
            self.sandbox.close()


class WarmPool:
    """Pre-started sandboxes for each chain (known by its /tmp), from its second call on."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock, self._calls = threading.Lock(), Counter[Path]()
        self._threads: ThreadPoolExecutor | None = None
        self._ready: list[_Entry] = []
        self._room = threading.Semaphore(_BACKLOG)

    def take(self, plan: MountPlan, factory: object) -> PreparedSandbox | None:
        self._reset_after_fork()
        with self._lock:
            self._calls[plan.tmp] += 1
        while entry := self._pop(lambda entry: entry[0][0].tmp == plan.tmp):
            key, future = entry
            if key != (plan, factory, len(_forks)):
                self._discard(future)
                continue
            try:
                prepared = future.result()
            except KeyboardInterrupt:
                self._discard(future)
                raise
            if prepared:
                if not is_readable(prepared.sandbox.fd):
                    return prepared
                self.release(prepared)
        return None

    def _reset_after_fork(self) -> None:
        """A forked child has none of the threads, and the sandboxes are its parent's."""
        if self._pid != os.getpid():
            self._reset()

    def _pop(self, is_wanted: "Callable[[_Entry], bool]") -> "_Entry | None":
        with self._lock:
            found = next((n for n, entry in enumerate(self._ready) if is_wanted(entry)), None)
            return None if found is None else self._ready.pop(found)

    def refill(self, plan: MountPlan, factory: object, make: Callable[[], PreparedSandbox]) -> None:
        """A mirror is updated by its call, so only a sandbox with an overlay can be pre-started."""
        with self._lock:
            wanted = min(_PER_CHAIN, self._calls[plan.tmp] - 1)
            if wanted < 1 or plan.strategy.stage != "overlay":
                return
            if self._threads is None:
                from concurrent.futures import ThreadPoolExecutor

                # Its threads last until `close`, as they must: a sandbox dies with its thread.
                self._threads = ThreadPoolExecutor(_PER_CHAIN + _BACKLOG, "fumehood-pool")
            for _ in range(wanted - sum(key[0].tmp == plan.tmp for key, _ in self._ready)):
                key = plan, factory, len(_forks)
                self._ready.append((key, self._threads.submit(_build, plan, make)))
        while oldest := self._pop(lambda _: len(self._ready) > _MAX_READY):
            self._discard(oldest[1])

    def release(self, prepared: PreparedSandbox) -> None:
        if self._threads and prepared.area.plan.strategy.stage == "overlay":
            self._close_later(lambda: prepared)
        else:  # The next call wants this mirror.
            _close(prepared)

    def _discard(self, future: "Future[PreparedSandbox | None]") -> None:
        self._close_later(future.result)

    def _close_later(self, prepared: Callable[[], PreparedSandbox | None]) -> None:
        def release() -> None:
            try:
                time.sleep(_HEAD_START)
                _close(prepared())
            finally:
                self._room.release()

        self._room.acquire()
        try:
            assert self._threads
            self._threads.submit(release)
        except RuntimeError:  # The interpreter is shutting down.
            release()

    def close(self) -> None:
        self._reset_after_fork()
        while entry := self._pop(lambda _: True):
            self._discard(entry[1])
        if self._threads:
            # No thread may end before the last sandbox that it made is closed in good order.
            for _ in range(_BACKLOG):
                self._room.acquire()
            self._threads.shutdown()
            self._threads = None
            self._room.release(_BACKLOG)


def _build(plan: MountPlan, make: Callable[[], PreparedSandbox]) -> PreparedSandbox | None:
    time.sleep(_HEAD_START)
    folders = [path for path in plan.identities if os.path.isdir(path)]
    if len(folders) > _MAX_HELD:
        return None
    try:
        with contextlib.ExitStack() as held:
            for folder in folders:  # While one is held, no new folder gets its inode's number.
                held.callback(os.close, os.open(folder, os.O_PATH))
            prepared = make()
            prepared.held.push(held.pop_all())
    except (SandboxError, OSError):  # The call will try for itself, and say why.
        return None
    if identify_paths(plan.identities) == plan.identities:
        return prepared
    _close(prepared)
    return None


def _close(prepared: PreparedSandbox | None) -> None:
    if prepared:
        with contextlib.suppress(SandboxError, OSError):  # What stays is swept later.
            prepared.close()
