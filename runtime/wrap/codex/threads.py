"""Codex's threads, as its requests to the model describe them. A spawned one is a subagent."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fumehood.runtime.errors import FumehoodError

from ..calls.attribution import MAIN, MAX_AGENTS, Attribution

FULL_ACCESS, WORKSPACE_WRITE, READ_ONLY = "danger-full-access", "workspace-write", "read-only"
_MOST_AWAITED = 256


class Origin(NamedTuple):
    """A request's thread, by the program's word."""

    thread: str = ""
    parent: str = ""
    is_spawned: bool = False
    mode: str = ""
    """Codex's own sandbox mode."""
    source: str = ""


def origin_of(request: Mapping[str, Any]) -> Origin:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        turn = json.loads(request["client_metadata"]["x-codex-turn-metadata"])
        names = ("thread_id", "parent_thread_id", "subagent_kind", "sandbox_mode", "thread_source")
        thread, parent, kind, mode, source = (str(turn.get(name) or "")[:200] for name in names)
        return Origin(thread, parent, kind == "thread_spawn", mode, source)
    return Origin()


class Threads:
    """A thread asks the model before it runs any tool, so each is known in time."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._known = attribution, dict[str, Origin]()
        self._awaited: dict[str, list[Callable[[], None]]] = {}
        self.has_hooks = False
        """fumehood's hook has been called, as it is before each command and patch."""

    def saw(self, request: Mapping[str, Any]) -> None:
        if not (origin := origin_of(request)).thread:
            return
        self._awaited.pop(origin.thread, None)
        if (earlier := self._known.get(origin.thread)) and earlier.is_spawned:
            origin = earlier._replace(mode=origin.mode or earlier.mode)
        if not earlier and len(self._known) >= MAX_AGENTS:
            raise FumehoodError(f"a run may have {MAX_AGENTS:,} threads")
        self._known[origin.thread] = origin
        if origin.is_spawned and not earlier:
            self._attribution.started(origin.thread)
            if (parent := self.agent(origin.parent)) is not None:
                self._attribution.has_parent(origin.thread, parent)

    def check_hooks(self, misfit: Callable[[str], Exception]) -> None:
        """Without them a patch could land in part, and the user's guards would not run."""
        if not self.has_hooks:
            raise misfit("it does not call the hooks of its requirements.toml")

    def agent(self, thread: object) -> str | None:
        if origin := self._known.get(str(thread)):
            return origin.thread if origin.is_spawned else MAIN
        return None

    def mode(self, thread: object) -> str:
        return self._known.get(str(thread), Origin()).mode

    def awaits(self, thread: object, cancel: Callable[[], None]) -> None:
        """It waits for this command until it next asks the model."""
        if (key := str(thread)) in self._known:
            self._awaited[key] = [*self._awaited.get(key, ())[-_MOST_AWAITED:], cancel]

    def interrupt(self, thread: object) -> None:
        """Codex itself would let these run on, and their changes would land later."""
        for cancel in self._awaited.pop(str(thread), ()):
            cancel()
