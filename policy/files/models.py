"""The pydantic models of a policy file, and the messages for validation errors."""

import difflib
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from ..errors import PolicyError
from ..patterns.hosts import LOCAL
from ..verdict import Action
from .document import Node

VERSION = "1"
EFFECTS = ("allow", "ask", "deny", "only")
_DIGEST = r"^(?i)(sha256:)?[0-9a-f]{64}$"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: object) -> float:
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhd])", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("write a time like 90s, 15m, 8h or 2d")
    return float(found[1]) * _UNITS[found[2]]


def _lifetime(value: object) -> float:
    words = {"false": 0, "no": 0, "off": 0, "true": math.inf, "yes": math.inf, "on": math.inf}
    if (word := str(value).strip().lower()) in words:
        return words[word]
    try:
        return _seconds(value)
    except ValueError:
        raise ValueError("write false, or how long a grant lasts, like 8h or 30d") from None


def _webhook(text: str) -> str:
    url = urlsplit(text)
    is_local = url.scheme == "http" and url.hostname in (*LOCAL, "::1")
    if not (is_local or url.scheme == "https") or not url.hostname or url.port == 0:
        raise ValueError("write an https:// URL; plain http:// is for this machine alone")
    if "@" in url.netloc or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("the URL may have no user name, space or letter beyond ASCII")
    return text


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Lifetime = Annotated[float, BeforeValidator(_lifetime)]
Approver = Annotated[Literal["any", "other"], BeforeValidator(lambda v: str(v).lower())]
_Size = Annotated[ByteSize, Field(gt=0)]
_Name = Annotated[Text, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$")]


class Model(BaseModel):
    """A model that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Limits(Model):
    seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    memory: _Size | None = None
    processes: int | None = Field(None, gt=0)
    disk: _Size | None = None
    output: _Size | None = None


class _Sandbox(Model):
    backend: Annotated[Literal["docker"], BeforeValidator(lambda v: str(v).lower())] | None = None
    image: _Name | None = None
    runtime: _Name | None = None


class RuleModel(Model):
    """A rule as it is written."""

    who: Texts = Field(min_length=1)
    why: str | None = None
    depth: str = ">=0"
    users: Texts | None = None
    groups: Texts | None = None
    allow: dict[Action, Texts] = {}
    ask: dict[Action, Texts] = {}
    deny: dict[Action, Texts] = {}
    only: dict[Action, Texts] = {}
    env: Texts = []
    limits: _Limits | None = None
    max_depth: int | None = Field(None, ge=0)
    sandbox: _Sandbox | None = None
    always: Lifetime = math.inf
    expires: Annotated[float, BeforeValidator(_seconds)] = math.inf
    approver: Approver = "any"


class _Pin(Model):
    source: Text | None = None
    digest: str | None = Field(None, pattern=_DIGEST)

    @model_validator(mode="after")
    def _pins_something(self) -> "_Pin":
        if self.source is None and self.digest is None:
            raise ValueError("a pin needs a source or a digest")
        return self


class _ServerPin(Model):
    digest: str = Field(pattern=_DIGEST)


class _Notify(Model):
    command: list[Text] = Field([], min_length=1)
    webhook: Annotated[Text, AfterValidator(_webhook)] = ""


class FileModel(Model):
    """A policy file as it is written."""

    version: str
    skills: dict[str, _Pin] | None = None
    plugins: dict[str, _Pin] | None = None
    mcp: dict[str, _ServerPin] | None = None
    roles: dict[str, Texts] | None = None
    rules: list[RuleModel] | None = None
    lock: Texts | None = None
    notify: _Notify | None = None


M = TypeVar("M", bound=Model)


def validated(model: type[M], document: Node, path: str, kind: str) -> M:
    if not isinstance(document.value, dict):
        cause = f"a {kind} is a mapping that starts with `version: {VERSION}`"
        raise PolicyError(cause, path, document.line)
    version = document.value.get("version")
    if version is not None and version.value != VERSION:
        raise PolicyError(f"this fumehood reads a {kind} of version {VERSION}", path, version.line)
    try:
        return model.model_validate(document.plain())
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda e: e["type"] == "missing")
        raise PolicyError(_cause(first, model), path, document.line_of(first["loc"])) from None


def _keys_at(kind: Any, steps: Sequence[str | int]) -> list[str]:
    """The keys of the model that these steps lead to."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return [key for inner in get_args(kind) for key in _keys_at(inner, steps)]
    for index, step in enumerate(steps):
        if step in kind.model_fields:
            return _keys_at(kind.model_fields[str(step)].annotation, steps[index + 1 :])
    return list(kind.model_fields)


def unknown(kind: str, name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        return f"unknown {kind} {name!r}; did you mean '{close[0]}'?"
    return f"unknown {kind} {name!r}; known here: {', '.join(known[:20]) or 'none'}"


def _cause(error: Any, model: type[Model]) -> str:
    names = [step for step in error["loc"] if isinstance(step, str) and step != "[key]"]
    name = names[-1] if names else "the file"
    match error["type"]:
        case "extra_forbidden":
            return unknown("key", name, _keys_at(model, error["loc"][:-1]))
        case "enum":
            return unknown("action", name, list(Action))
        case "missing":
            hint = f"; start with `version: {VERSION}`" if name == "version" else ""
            return f"`{name}` is missing{hint}"
        case "dict_type" if name in EFFECTS:
            return f'`{name}` takes actions with their patterns, as in {name}: {{write: ["*.md"]}}'
        case "list_type" if name == "command":
            return "`command` is a list of words, as in [notify-send, fumehood]; no shell reads it"
        case "string_pattern_mismatch" if name != "digest":
            return f"`{name}` has a character that no such name has"
        case "dict_type" | "model_type":
            return f"`{name}` needs keys with values here"
        case "string_type" if isinstance(error["input"], dict):
            return f"`{name}` needs text here; remove the space after the colon, or add quotes"
    return f"`{name}`: {error['msg'].removeprefix('Value error, ')}"
