"""Making the next sandbox ahead of time, and clearing away the last one, off the call's path.

Guarantees: a spare is handed out once, and only for a plan equal to the one it was made from.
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
from .ends import is_readable
from .errors import SandboxError
from .plan import Plan, witness
from .site import Site

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    _Spare = tuple[tuple[Plan, object, int], Future["Standing | None"]]

_SPARES = 2  # While one is taken, the next is half made.
_MAX_SPARES, _BACKLOG = 6, 4
_MAX_HELD = 80  # Folders, each of which takes a descriptor.
_HEAD_START = 0.002  # Seconds in which the call that has just ended has the interpreter to itself.


# A fork of this process would hold a spare's input open, so no spare is used across one.
_forks: list[None] = []
os.register_at_fork(before=lambda: _forks.append(None))


@frozen
class Standing:
    site: Site
    sandbox: Sandbox
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def close(self) -> None:
        with self.held, contextlib.closing(self.site):
            self.sandbox.close()


class WarmPool:
    """Each chain, known by its /tmp, has its own, once a second call shows that more may come."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._lock, self._calls = threading.Lock(), Counter[Path]()
        self._threads: ThreadPoolExecutor | None = None
        self._ready: list[_Spare] = []
        self._room = threading.Semaphore(_BACKLOG)

    def take(self, plan: Plan, maker: object) -> Standing | None:
        self._disown()
        with self._lock:
            self._calls[plan.tmp] += 1
        while spare := self._pop(lambda spare: spare[0][0].tmp == plan.tmp):
            key, future = spare
            if key != (plan, maker, len(_forks)):
                self._discard(future)
                continue
            try:
                standing = future.result()
            except KeyboardInterrupt:
                self._discard(future)
                raise
            if standing:
                if not is_readable(standing.sandbox.fd):
                    return standing
                self.clear(standing)
        return None

    def _disown(self) -> None:
        """A fork has none of the threads, and the spares are its parent's."""
        if self._pid != os.getpid():
            self._begin()

    def _pop(self, is_wanted: "Callable[[_Spare], bool]") -> "_Spare | None":
        with self._lock:
            found = next((n for n, spare in enumerate(self._ready) if is_wanted(spare)), None)
            return None if found is None else self._ready.pop(found)

    def stock(self, plan: Plan, maker: object, make: Callable[[], Standing]) -> None:
        """A mirror is kept up by its call, so only an overlay can be made ahead."""
        with self._lock:
            wanted = min(_SPARES, self._calls[plan.tmp] - 1)
            if wanted < 1 or plan.way.stage != "overlay":
                return
            if self._threads is None:
                from concurrent.futures import ThreadPoolExecutor

                # Its threads last until `close`, as they must: a sandbox dies with its maker.
                self._threads = ThreadPoolExecutor(_SPARES + _BACKLOG, "fumehood-spares")
            for _ in range(wanted - sum(key[0].tmp == plan.tmp for key, _ in self._ready)):
                key = plan, maker, len(_forks)
                self._ready.append((key, self._threads.submit(_made, plan, make)))
        while oldest := self._pop(lambda _: len(self._ready) > _MAX_SPARES):
            self._discard(oldest[1])

    def clear(self, standing: Standing) -> None:
        if self._threads and standing.site.plan.way.stage == "overlay":
            self._later(lambda: standing)
        else:  # The next call wants this mirror.
            _cleared(standing)

    def _discard(self, future: "Future[Standing | None]") -> None:
        self._later(future.result)

    def _later(self, standing: Callable[[], Standing | None]) -> None:
        def clear() -> None:
            try:
                time.sleep(_HEAD_START)
                _cleared(standing())
            finally:
                self._room.release()

        self._room.acquire()
        try:
            assert self._threads
            self._threads.submit(clear)
        except RuntimeError:  # The interpreter is on its way out.
            clear()

    def close(self) -> None:
        self._disown()
        while spare := self._pop(bool):
            self._discard(spare[1])
        if self._threads:
            # No thread may end before the last sandbox that it made is closed in good order.
            for _ in range(_BACKLOG):
                self._room.acquire()
            self._threads.shutdown()
            self._threads = None
            self._room.release(_BACKLOG)


def _made(plan: Plan, make: Callable[[], Standing]) -> Standing | None:
    time.sleep(_HEAD_START)
    folders = [path for path in plan.witnesses if os.path.isdir(path)]
    if len(folders) > _MAX_HELD:
        return None
    try:
        with contextlib.ExitStack() as held:
            for folder in folders:  # While one is held, no new folder gets its inode's number.
                held.callback(os.close, os.open(folder, os.O_PATH))
            standing = make()
            standing.held.push(held.pop_all())
    except (SandboxError, OSError):  # The call will try for itself, and say why.
        return None
    if witness(plan.witnesses) == plan.witnesses:
        return standing
    _cleared(standing)
    return None


def _cleared(standing: Standing | None) -> None:
    if standing:
        with contextlib.suppress(SandboxError, OSError):  # What stays is swept later.
            standing.close()
