"""Parsing the hooks in `hooks.json` or in front matter, and matching them against events.

A matcher is an untrusted regular expression, which could hang this process. So it is never
compiled: the subset of the syntax that matchers use is translated to globs.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError

from ..fields.keys import as_boolean, other_keys, plain_key
from ..fields.tool_rules import is_scoped, may_run_any, path_fits, split

GUARDS = ("UserPromptSubmit", "UserPromptExpansion", "PreToolUse", "PermissionRequest")
"""If a hook of these events gives no answer, what it guards does not go on."""
_ON_TOOLS = ("PreToolUse", "PermissionRequest", "PostToolUse", "PostToolUseFailure")
_ON_LOOPS = ("SessionStart", "Stop", "SubagentStart", "SubagentStop", "PreCompact", "PostCompact")
BLOCKING = (*GUARDS, *_ON_LOOPS, "PostToolUse", "PostToolUseFailure", "PostToolBatch")
OBSERVING = ("StreamDelta", "SessionEnd")
# Either fumehood never does what these are about, or their hooks cannot prevent it.
_NOT_FIRED = re.compile(
    r"setup|notification|interrupt|stopfailure|permissiondenied|messagedisplay|instructionsloaded"
    r"|teammateidle|task(created|completed)|configchange|cwdchanged|directoryadded|filechanged"
    r"|worktree(create|remove)|elicitation(result)?"
)
DEFAULT_SECONDS, MAX_SECONDS, MAX_HOOKS = 60, 600, 100
_CONDITION = re.compile(r"[\w-]+(?:\(.*\))?", re.DOTALL)


@frozen
class Hook:
    """A command that a plugin or a skill runs on an event."""

    event: str
    matcher: str
    command: str
    """Empty for a guard that fumehood cannot run. The user is asked in its place."""
    blocking: bool
    """The agent waits for it."""
    seconds: float
    args: list[str] | None = None
    """If set, `command` is a program that is run without a shell."""
    condition: str = ""
    """As in `Bash(git commit *)`."""
    once: bool = False
    sets_env: bool = False
    """It is given a `CLAUDE_ENV_FILE`."""

    def matches(self, name: str | None, arguments: Mapping[str, Any]) -> bool:
        """`name` is what this event's matchers apply to, such as a tool; None if nothing is."""
        if name is None:
            return True
        globs = globs_of(self.matcher)
        is_named = globs is None or any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)
        return is_named and self._holds_for(name.lower(), arguments)

    def _holds_for(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        """When in doubt, run the hook and let it decide."""
        if not _CONDITION.fullmatch(self.condition):
            return True
        name, scope = split(self.condition)
        if name != tool and not tool.startswith(f"{name}__"):
            return False
        if tool == "bash" and is_scoped(self.condition):
            line = str(arguments.get("command") or "")
            is_computed = " " in scope.removesuffix("*").strip() and re.search(r"[$`]", line)
            return bool(is_computed) or fnmatchcase(line, scope) or may_run_any(line, [scope])
        if scope and "${" not in scope and isinstance(path := arguments.get("file_path"), str):
            return any(path_fits(one, scope) for one in (path, _resolved(path)))
        return True


def _resolved(path: str) -> str:
    try:
        return os.path.realpath(path)
    except ValueError:
        return path


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Handler(_Open):
    type: str = "command"
    command: str = Field("", max_length=20_000)
    args: list[str] | None = None
    timeout: float | None = Field(None, gt=0)
    is_async: bool = Field(False, alias="async")
    # The keys of front matter are read in small letters.
    rewakes: bool = Field(False, validation_alias=AliasChoices("asyncRewake", "asyncrewake"))
    condition: str = Field("", alias="if", max_length=500)
    once: Any = None
    shell: Any = None


class _Group(_Open):
    matcher: str | None = Field(None, max_length=2000)
    hooks: list[_Handler]


class _File(_Open):
    hooks: dict[str, list[_Group]]


@dataclass
class ParsedHooks:
    """Hooks, with what of them has no effect."""

    sets_env: bool = False
    hooks: list[Hook] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unmet: list[str] = field(default_factory=list)
    """What may guard something, and cannot be run."""
    asked_instead: list[str] = field(default_factory=list)
    """Those of `unmet` in whose place the user is asked."""

    def read(self, document: dict[str, Any], file: str) -> None:
        bare = {key: v for key, v in document.items() if key not in ("description", "$schema")}
        try:
            parsed = _File.model_validate(bare if "hooks" in bare else {"hooks": bare})
        except ValidationError as error:
            first = error.errors()[0]
            why = "expected an object" if first["type"] == "model_type" else first["msg"]
            raise FumehoodError(f"{file}: {'.'.join(map(str, first['loc']))}: {why}") from None
        known = {event.lower(): event for event in (*BLOCKING, *OBSERVING)}
        self._report(parsed)
        # An event beside `hooks` is one that its author has put a level too high.
        self.unmet += [f"`{key}`" for key in parsed.model_extra or () if plain_key(key) in known]
        for raw, groups in parsed.hooks.items():
            if event := known.get(plain_key(raw)):
                for group in groups:
                    self._report(group)
                    for handler in group.hooks:
                        self._add(event, group.matcher or "", handler, file)
            elif _NOT_FIRED.fullmatch(plain_key(raw)) or not groups:
                self.warnings.append(f"its {raw} hooks never run: fumehood has no such event")
            else:
                self.unmet.append(f"hooks of the unknown event `{shortened(raw, 60)}`")
        if len(self.hooks) > MAX_HOOKS:
            raise FumehoodError(f"{file}: a plugin or a skill may have {MAX_HOOKS} hooks")

    def _report(self, part: _Open) -> None:
        unused, unmet = other_keys(part.model_extra or {}, ())
        self.warnings += [f"fumehood makes no use of {key} in its hooks" for key in unused]
        self.unmet += [f"{key} in its hooks" for key in unmet]

    def _add(self, event: str, matcher: str, h: _Handler, file: str) -> None:
        blocking, kind = event in BLOCKING and not (h.is_async or h.rewakes), h.type
        if kind.lower() == "command" and h.args is None and h.shell not in (None, "bash", "sh"):
            kind = str(h.shell)
        if kind.lower() != "command":
            if not blocking or event not in GUARDS:
                self.warnings.append(f"a {event} hook never runs: its type is {kind}, not command")
                return
            self.unmet.append(f"a {event} hook of type {shortened(kind, 60)}")
            self.asked_instead.append(self.unmet[-1])
            self.hooks.append(Hook(event, matcher, "", True, 0, None, h.condition))
            return
        if not h.command.strip():
            raise FumehoodError(f"{file}: a {event} hook has no `command`")
        self._report(h)
        if globs_of(matcher) is None:
            self.warnings.append(f"the matcher {matcher} is too intricate, so it matches all")
        if h.rewakes:
            self.warnings.append("`asyncRewake` is taken as `async`: no hook wakes an idle model")
        if h.condition and event not in _ON_TOOLS:
            self.warnings.append(f"fumehood makes no use of `if` in its {event} hooks")
        condition = h.condition if event in _ON_TOOLS else ""
        seconds = min(h.timeout or DEFAULT_SECONDS, MAX_SECONDS)
        sets_env = self.sets_env and blocking and event == "SessionStart"
        more = (h.args, condition, bool(as_boolean(h.once)), sets_env)
        self.hooks.append(Hook(event, matcher, h.command, blocking, seconds, *more))


def front_matter_hooks(written: object) -> ParsedHooks:
    parsed = ParsedHooks()
    if written:
        try:
            parsed.read({"hooks": written}, "front matter")
        except FumehoodError as error:
            return ParsedHooks(unmet=[f"hooks that cannot be read ({shortened(str(error), 200)})"])
    return parsed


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
