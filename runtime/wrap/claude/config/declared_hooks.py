"""The hooks and the status line that others have declared, as entries of the managed settings.

Guarantees: the program gets an index in place of each command; no text of a hook's author can make
the managed settings invalid; and a guard that fumehood cannot run is declared as one that blocks.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fumehood.approvals import shortened
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills import Skill

from ...outer.sandbox import SHIMS
from .sources import Json, is_on, part, texts

CHANNEL = "fumehood-hook"
WEEK = 7 * 86400  # A hook waits for as long as a question does.
STATUS_LINE = "statusLine"
GUARDS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit", "UserPromptExpansion")
_FOR_A_MODEL = (
    *("PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "Stop"),
    *("SubagentStop", "TaskCreated", "TaskCompleted"),
)
_EVENTS = (
    *(*GUARDS, *_FOR_A_MODEL, "SessionStart", "SessionEnd", "Setup", "SubagentStart"),
    *("StopFailure", "Notification", "PreCompact", "PostCompact", "PostToolBatch"),
    *("PermissionDenied", "CwdChanged", "InstructionsLoaded", "TeammateIdle"),
)
# Front matter is read with its keys in small letters.
_KEYS = {key.lower(): key for key in ("asyncRewake", "statusMessage", "allowedEnvVars")}
_SECONDS, _MAX_HOOKS, _MAX_TEXT = 600, 1000, 100_000


@dataclass(frozen=True, eq=False)
class Owner:
    """Whose hooks they are."""

    file: str
    subject: Callable[[], Skill | Subject] | None = None
    """None for the person's own, which add nothing to the chain."""
    is_trusted: bool = False
    """Its scripts may lie anywhere on the host."""
    applies: Callable[[Json], bool] | None = None
    """For a skill's or a subagent's, which count only while that is at work."""


@dataclass(eq=False)
class Declared:
    """One hook. With no `command`, it only blocks."""

    event: str
    owner: Owner
    command: str | Sequence[str] = field(repr=False)
    seconds: float = _SECONDS
    is_awaited: bool = True
    matcher: str = ""
    is_once: bool = False
    has_run: bool = False

    @property
    def is_guard(self) -> bool:
        return self.event in GUARDS and self.is_awaited


class DeclaredHooks:
    """`settings` is for the `hooks` of the managed settings."""

    def __init__(self, note: Callable[[str], object], influence: Callable[[Owner], object]) -> None:
        self._note, self._influence = note, influence
        self.hooks: list[Declared] = []
        self.settings: dict[str, list[Json]] = {}

    def add(self, events: object, owner: Owner, *, of_agent: bool = False) -> None:
        for named, matcher, handler in _handlers(events, owner.file):
            event = next((one for one in _EVENTS if one.lower() == named.lower()), named)
            event = "SubagentStop" if of_agent and event == "Stop" else event
            if event not in _EVENTS:
                self._note(f"{owner.file}: its {shortened(event, 40)} hooks never run here.")
            elif entry := self._entry(event, matcher, handler, owner):
                self.settings.setdefault(event, []).append({"matcher": matcher, "hooks": [entry]})

    def status_line(self, given: Json, owner: Owner) -> Json:
        command = self._shim(Declared(STATUS_LINE, owner, str(given["command"]), is_awaited=False))
        numbers = {key: given.get(key) for key in ("padding", "refreshInterval")}
        usable = {key: n for key, n in numbers.items() if type(n) is int and 0 < n < WEEK}
        return {"type": "command", "command": command, **usable}

    def _shim(self, hook: Declared) -> str:
        if len(self.hooks) >= _MAX_HOOKS:
            raise FumehoodError(f"{hook.owner.file}: a run may have {_MAX_HOOKS:,} hooks")
        self.hooks.append(hook)
        return f"{SHIMS}/{CHANNEL} {len(self.hooks) - 1}"

    def _entry(self, event: str, matcher: str, handler: Json, owner: Owner) -> Json | None:
        kind, seconds = handler.get("type", "command"), _seconds(handler.get("timeout"))
        shared = {k: v for k in ("if", "statusMessage") if isinstance(v := handler.get(k), str)}
        if kind in ("prompt", "agent") and event in _FOR_A_MODEL and not owner.applies:
            words = {
                k: v for k in ("prompt", "model") if isinstance(v := handler.get(k), str) and v
            }
            if "prompt" in words:  # The program asks its model, and runs nothing.
                self._influence(owner)
                timeout = {"timeout": seconds} if "timeout" in handler else {}
                return {"type": kind, **words, **shared, **timeout}
        modes = {key: True for key in ("async", "asyncRewake") if is_on(handler.get(key))}
        hook = Declared(event, owner, _command_of(handler), seconds, not modes, matcher)
        hook.is_once = is_on(handler.get("once")) and bool(owner.applies)
        if not hook.command:
            effect = "it blocks what it guards" if hook.is_guard else "it is left out"
            what = f"a {event} hook of type {shortened(str(kind), 20)}"
            self._note(f"{owner.file}: {what} cannot be run here, so {effect}.")
            if not hook.is_guard:
                return None
        entry = {"type": "command", "command": self._shim(hook), "timeout": WEEK, **shared, **modes}
        return entry | ({"onFailure": "block"} if hook.is_guard else {})


def _handlers(events: object, file: str) -> Iterator[tuple[str, str, Json]]:
    """What is not in the usual form is an error, since it may have been meant as a guard."""

    def objects(value: object, place: str) -> list[Json]:
        if not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
            raise FumehoodError(f"{file}: `{shortened(place, 80)}` must be a list of objects")
        return value

    if events and not isinstance(events, dict):
        raise FumehoodError(f"{file}: `hooks` must be an object")
    for event, groups in part(events).items():
        if event in ("description", "$schema", "hooks") or groups is None:
            continue
        for group in objects(groups, f"hooks.{event}"):
            if not isinstance(matcher := group.get("matcher") or "", str):
                raise FumehoodError(f"{file}: a hook's `matcher` must be text")
            for handler in objects(group.get("hooks"), f"hooks.{event}[].hooks"):
                yield event, matcher, {_KEYS.get(k, k): value for k, value in handler.items()}


def _seconds(value: object) -> float:
    is_number = re.fullmatch(r"[0-9]{1,5}(?:\.[0-9]+)?", str(value))
    return (is_number and float(str(value))) or _SECONDS


def _command_of(handler: dict[str, Any]) -> str | Sequence[str]:
    kind, command = handler.get("type", "command"), handler.get("command")
    if kind == "http" and isinstance(url := handler.get("url"), str):
        headers = {"Content-Type": "application/json", **part(handler, "headers")}
        named = set(texts(handler.get("allowedEnvVars")))
        options = " ".join(f"-H {_quoted(f'{k}: {v}', named)}" for k, v in headers.items())
        return f"curl -fsS --data-binary @- {options} --url {shlex.quote(url)}"
    if kind != "command" or not isinstance(command, str) or len(command) > _MAX_TEXT:
        return ""
    return (command, *texts(handler["args"])) if isinstance(handler.get("args"), list) else command


def _quoted(text: str, variables: set[str]) -> str:
    """One shell word, in which only these variables expand."""
    pieces = re.split(r"\$\{?([A-Za-z_]\w*)\}?", text, flags=re.ASCII)
    return "".join(
        (f'"${piece}"' if piece in variables else "") if n % 2 else shlex.quote(piece)
        for n, piece in enumerate(pieces)
    )
