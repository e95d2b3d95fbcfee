"""The policy file's schema, and its translation into rules."""

import difflib
import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from .document import Node, read_yaml
from .errors import PolicyError
from .host_sets import HOST_SETS
from .patterns import check_pattern
from .rule import Layer, Limits, Pattern, Patterns, Pin, PolicyFile, Rule
from .verdict import Action
from .wildcards import name_matches

VERSION = "1"
_EFFECTS = ("allow", "ask", "deny", "only")
_WHO = re.compile(r"\*|agent|(skill|plugin|mcp|role):[^\s,]+")
_KEPT_OUTSIDE = re.compile(r"(OPENAI|ANTHROPIC|FUMEHOOD)_.*|HOME|PATH|LD_.*")

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
_Texts = Annotated[list[_Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_Size = Annotated[ByteSize, Field(gt=0)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Limits(_Model):
    seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    memory: _Size | None = None
    processes: int | None = Field(None, gt=0)
    disk: _Size | None = None
    output: _Size | None = None


class _Rule(_Model):
    who: _Texts = Field(min_length=1)
    why: str | None = None
    depth: str = ">=0"
    users: _Texts | None = None
    groups: _Texts | None = None
    allow: dict[Action, _Texts] = {}
    ask: dict[Action, _Texts] = {}
    deny: dict[Action, _Texts] = {}
    only: dict[Action, _Texts] = {}
    env: _Texts = []
    limits: _Limits | None = None
    max_depth: int | None = Field(None, ge=0)


class _Pin(_Model):
    source: _Text | None = None
    digest: str | None = Field(None, pattern=r"^(?i)(sha256:)?[0-9a-f]{64}$")

    @model_validator(mode="after")
    def _pins_something(self) -> "_Pin":
        if self.source is None and self.digest is None:
            raise ValueError("a pin needs a source or a digest")
        return self


class _File(_Model):
    version: str
    skills: dict[str, _Pin] | None = None
    roles: dict[str, _Texts] | None = None
    rules: list[_Rule] | None = None
    lock: _Texts | None = None


def parse(data: bytes, path: str, layer: Layer) -> PolicyFile:
    document = read_yaml(data, path)
    return _Translation(document, path).file(layer, hashlib.sha256(data).hexdigest())


class _Translation:
    def __init__(self, document: Node, path: str) -> None:
        self._document, self._path = document, path
        if not isinstance(document.value, dict):
            raise self._error(f"a policy is a mapping that starts with `version: {VERSION}`")
        version = document.value.get("version")
        if version is not None and version.value != VERSION:
            raise self._error(f"this fumehood reads policies of version {VERSION}", "version")
        try:
            self._file = _File.model_validate(document.plain())
        except ValidationError as error:
            # A misspelt key is also a missing one, and the misspelling is the cause.
            first = min(error.errors(), key=lambda e: e["type"] == "missing")
            raise self._error(_cause(first), *first["loc"]) from None
        self._roles = self._file.roles or {}
        self._members: dict[str, tuple[str, ...]] = {}

    def _error(self, cause: str, *where: str | int) -> PolicyError:
        return PolicyError(cause, self._path, self._document.line_of(where))

    def _origin(self, *where: str | int) -> str:
        return f"{self._path}:{self._document.line_of(where)}"

    def file(self, layer: Layer, digest: str) -> PolicyFile:
        for role in self._roles:
            self._role(role, ())
        pins = {
            f"skill:{name}": Pin(
                self._origin("skills", name),
                pin.source,
                pin.digest and "sha256:" + pin.digest.lower().removeprefix("sha256:"),
            )
            for name, pin in (self._file.skills or {}).items()
        }
        rules = tuple(self._rule(rule, i) for i, rule in enumerate(self._file.rules or ()))
        return PolicyFile(self._path, layer, digest, rules, pins, dict(self._locks(layer)))

    def _locks(self, layer: Layer) -> Iterator[tuple[Action, str]]:
        for index, name in enumerate(self._file.lock or ()):
            if layer is not Layer.TEAM:
                raise self._error("only the team's policy file may have `lock`", "lock")
            if name.lower() not in list(Action):
                raise self._error(_unknown("action", name, list(Action)), "lock", index)
            yield Action(name.lower()), self._origin("lock", index)

    def _role(self, role: str, within: tuple[str, ...]) -> tuple[str, ...]:
        if role in within or len(within) > 32:
            raise self._error(f"role {role!r} contains itself, or nests too deep", "roles", role)
        if role not in self._members:
            self._members[role] = self._who(self._roles[role], (*within, role), "roles", role)
        return self._members[role]

    def _who(self, names: list[str], within: tuple[str, ...], *where: str | int) -> tuple[str, ...]:
        found: list[str] = []
        for index, written in enumerate(names):
            name = re.sub(r":\s+", ":", written.lower())
            if not _WHO.fullmatch(name):
                cause = (
                    f"{written!r} is not agent, skill:NAME, plugin:NAME, mcp:NAME, role:NAME or *"
                )
                raise self._error(cause, *where, index)
            if not name.startswith("role:"):
                found.append(name)
                continue
            wanted = name.removeprefix("role:")
            roles = [role for role in self._roles if name_matches(wanted, role)]
            if not roles:
                raise self._error(_unknown("role", wanted, list(self._roles)), *where, index)
            found += [member for role in roles for member in self._role(role, within)]
        return tuple(dict.fromkeys(found))

    def _rule(self, rule: _Rule, index: int) -> Rule:
        at = ("rules", index)
        why = " ".join((rule.why or "").split())
        if "read" in rule.ask:
            cause = (
                "a read cannot be asked about, since files are hidden up front; allow or deny it"
            )
            raise self._error(cause, *at, "ask", "read")
        for name in rule.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or _KEPT_OUTSIDE.fullmatch(name):
                raise self._error(f"{name!r} is not a variable that may be passed in", *at, "env")
        allow, ask, deny, only = (self._patterns(rule, effect, why, *at) for effect in _EFFECTS)
        return Rule(
            origin=self._origin(*at),
            why=why,
            who=self._who(rule.who, (), *at, "who"),
            depths=self._depths(rule.depth, *at, "depth"),
            users=None if rule.users is None else tuple(rule.users),
            groups=None if rule.groups is None else tuple(rule.groups),
            allow=allow,
            ask=ask,
            deny=deny,
            only=only,
            env=tuple(rule.env),
            limits=Limits(**rule.limits.model_dump()) if rule.limits else Limits(),
            max_depth=rule.max_depth,
        )

    def _patterns(self, rule: _Rule, effect: str, why: str, *at: str | int) -> Patterns:
        lists: dict[Action, list[str]] = getattr(rule, effect)
        origin, found = self._origin(*at), dict[Action, tuple[Pattern, ...]]()
        for action, written in lists.items():
            texts: list[str] = []
            for index, text in enumerate(written):
                try:
                    texts += _checked(action, effect, text)
                except PolicyError as error:
                    raise self._error(error.cause, *at, effect, action, index) from None
            found[action] = tuple(Pattern(text, origin, why) for text in texts)
        return found

    def _depths(self, text: str, *where: str | int) -> range:
        found = re.fullmatch(r"\s*(>=|<=|>|<|==?)?\s*([0-9]{1,6})\s*", text)
        if not found:
            raise self._error(f'depth {text!r} is not like 2, ">=2" or "<2"', *where)
        n, end = int(found[2]), sys.maxsize
        ranges = {">=": range(n, end), ">": range(n + 1, end), "<=": range(n + 1), "<": range(n)}
        return ranges.get(found[1], range(n, n + 1))


def _checked(action: Action, effect: str, text: str) -> Sequence[str]:
    if action is Action.NET and text.lower().startswith("set:"):
        name = text[4:].strip().lower()
        if name not in HOST_SETS:
            raise PolicyError(_unknown("set of hosts", name, list(HOST_SETS)))
        return HOST_SETS[name]
    check_pattern(action, effect, text)
    return [text]


def _unknown(kind: str, name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        return f"unknown {kind} {name!r}; did you mean '{close[0]}'?"
    return f"unknown {kind} {name!r}; known here: {', '.join(known[:20]) or 'none'}"


def _cause(error: Any) -> str:
    names = [step for step in error["loc"] if isinstance(step, str) and step != "[key]"]
    name = names[-1] if names else "the file"
    match error["type"]:
        case "extra_forbidden":
            owner = names[0 if names[0] == "skills" else -2] if len(names) > 1 else ""
            models: dict[str, type[_Model]] = {"rules": _Rule, "limits": _Limits, "skills": _Pin}
            model = models.get(owner, _File)
            return _unknown("key", name, list(model.model_fields))
        case "enum":
            return _unknown("action", name, list(Action))
        case "missing":
            return f"`{name}` is missing" + f"; start with `version: {VERSION}`" * (
                name == "version"
            )
        case "dict_type" if name in _EFFECTS:
            return f'`{name}` takes actions with their patterns, as in {name}: {{write: ["*.md"]}}'
        case "dict_type" | "model_type":
            return f"`{name}` needs keys with values here"
        case "string_type" if isinstance(error["input"], dict):
            return f"`{name}` needs text here; remove the space after the colon, or add quotes"
    return f"`{name}`: {error['msg'].removeprefix('Value error, ')}"
