"""Parsing the hooks in `hooks.json`, and matching them against events.

A matcher is an untrusted regular expression, which could hang this process. So it is never
compiled: the subset of the syntax that matchers use is translated to globs.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from fumehood.frozen import frozen
from fumehood.policy import commands_of
from fumehood.runtime.errors import FumehoodError

BLOCKING = ("SessionStart", "UserPromptSubmit", "PreToolUse", "Stop")
_GUARDS = ("UserPromptSubmit", "PreToolUse")
_AFTER_TOOLS = ("PostToolUse", "PostToolUseFailure")
OBSERVING = (*_AFTER_TOOLS, "SubagentStart", "SubagentStop", "StreamDelta", "SessionEnd")
DEFAULT_SECONDS, MAX_SECONDS = 60, 600
_CONDITION = re.compile(r"(\w+)(?:\((.*)\))?", re.DOTALL)


@frozen
class Hook:
    """A command that a plugin runs on an event."""

    event: str
    matcher: str
    command: str
    blocking: bool
    """The agent waits for it."""
    seconds: float
    args: list[str] | None = None
    """If set, `command` is a program that is run without a shell."""
    condition: str = ""
    """As in `Bash(git commit *)`."""

    def matches(self, name: str | None, arguments: Mapping[str, Any]) -> bool:
        """`name` is what this event's matchers apply to, such as a tool; None if nothing is."""
        if name is None:
            return True
        globs = globs_of(self.matcher)
        is_named = globs is None or any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)
        return is_named and self._holds_for(name, arguments)

    def _holds_for(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        if not (found := _CONDITION.fullmatch(self.condition)):
            return True
        if found[1] != tool or not found[2]:
            return found[1] == tool
        if tool != "Bash":  # When in doubt, run the hook and let it decide.
            return True
        glob, line = re.sub(r"[: ]\*$", "*", found[2]), str(arguments.get("command") or "")
        texts = (line, *(" ".join(part.words) for part in commands_of(line)))
        return any(fnmatchcase(text, glob.replace("[", "[[]")) for text in texts)


class _Handler(BaseModel):
    type: str = "command"
    command: str = Field("", max_length=20_000)
    args: list[str] | None = None
    timeout: float | None = Field(None, gt=0)
    is_async: bool = Field(False, alias="async")
    rewakes: bool = Field(False, alias="asyncRewake")
    condition: str = Field("", alias="if", max_length=500)


class _Group(BaseModel):
    matcher: str | None = Field(None, max_length=2000)
    hooks: list[_Handler]


class _File(BaseModel):
    hooks: dict[str, list[_Group]]


def hooks_in(document: dict[str, Any], file: str, warnings: list[str]) -> Iterator[Hook]:
    bare = {key: value for key, value in document.items() if key not in ("description", "$schema")}
    try:
        events = _File.model_validate(bare if "hooks" in bare else {"hooks": bare}).hooks
    except ValidationError as error:
        first = error.errors()[0]
        why = "expected an object" if first["type"] == "model_type" else first["msg"]
        raise FumehoodError(f"{file}: {'.'.join(map(str, first['loc']))}: {why}") from None
    known = {event.lower(): event for event in (*BLOCKING, *OBSERVING)}
    for raw, groups in events.items():
        if (event := known.get(raw.lower())) is None:
            warnings.append(f"its {raw} hooks never run: fumehood has no such event")
            continue
        for matcher, h in ((g.matcher or "", handler) for g in groups for handler in g.hooks):
            blocking = event in BLOCKING and not (h.is_async or h.rewakes)
            if h.type.lower() != "command":
                if blocking and event in _GUARDS:
                    raise FumehoodError(
                        f"{file}: a {event} hook of type {h.type} is a guard that fumehood cannot "
                        "run, so it would let everything through",
                        fix="in a copy of the plugin, make it a `command` hook or remove it",
                    )
                warnings.append(f"a {event} hook never runs: its type is {h.type}, not command")
                continue
            if not h.command.strip():
                raise FumehoodError(f"{file}: a {event} hook has no `command`")
            if globs_of(matcher) is None:
                warnings.append(f"the matcher {matcher} is too intricate, so it matches all")
            seconds = min(h.timeout or DEFAULT_SECONDS, MAX_SECONDS)
            yield Hook(event, matcher, h.command, blocking, seconds, h.args, h.condition)


_MAX_GLOBS = 256
_TOKEN = re.compile(r"\.[*+]?|\\[.-]|\[[\w-]+\]|[\w:-]")
_ATOM = rf"(?:{_TOKEN.pattern})"
_PIECE = re.compile(rf"\((?:\?:)?((?:{_ATOM}|\|)*)\)|({_ATOM})")
_GLOBS = {".": "?", ".*": "*", ".+": "?*", "\\.": ".", "\\-": "-"}


@lru_cache(maxsize=1024)
def globs_of(matcher: str) -> tuple[str, ...] | None:
    """Names with `|`, or a pattern with `.*`, `[Ww]`, `(a|b)`, `^` and `$`. None for any other."""
    if (matcher := matcher.strip()) in ("", "*"):
        return ("*",)
    if re.fullmatch(r"[\w\s|,-]+", matcher):
        return tuple(re.split(r"[\s|,]+", matcher))
    globs: list[str] = []
    for branch in re.split(r"\|(?![^(]*\))", matcher):
        body = branch.removeprefix("^").removesuffix("$")
        if _PIECE.sub("", body):
            return None
        choices = [list(map(_glob, (a or group).split("|"))) for group, a in _PIECE.findall(body)]
        start, end = "" if branch.startswith("^") else "*", "" if branch.endswith("$") else "*"
        for pieces in product(*choices):
            globs.append(start + "".join(pieces) + end)
            if len(globs) > _MAX_GLOBS:
                return None
    return tuple(globs)


def _glob(text: str) -> str:
    return _TOKEN.sub(lambda token: _GLOBS.get(token[0], token[0]), text)
