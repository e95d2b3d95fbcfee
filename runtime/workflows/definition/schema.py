"""The schema of a workflow file."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from .expressions import Template, as_text, decoded, number

MAX_STEPS = 500
MAX_ITEMS = 1000
MAX_FAN_OUTS = 20
MAX_PARALLEL = 32
MAX_COMMAND = 100_000  # The kernel takes 128 KiB for an argument or a variable.
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 366 * 86400
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("write text here; it needs quotes if it has `: ` or starts with { or [")
    if "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def _matching(pattern: str, allowed: str) -> PlainValidator:
    def check(value: object) -> str:
        if not re.fullmatch(pattern, name := _text(value).strip().lower()):
            raise ValueError(f"{name[:80]!r} is no name: use up to 64 {allowed}")
        return name

    return PlainValidator(check)


def _seconds(value: object) -> float:
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhd]?)", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("write a time like 90s, 15m, 8h or 2d")
    if (seconds := float(found[1]) * _UNITS[found[2]]) > _LONGEST:
        raise ValueError("a time may be at most 366d")
    return seconds


def _command(value: object) -> str:
    if "${{" in (text := _text(value)):
        how = 'with: {name: "${{ ... }}"}, and "$INPUT_NAME" in the command'
        raise ValueError(f"no value is spliced into a command; pass it as data: {how}")
    if not text.strip():
        raise ValueError("it is empty")
    if len(text.encode(errors="replace")) > MAX_COMMAND:
        raise ValueError(f"a command may have {MAX_COMMAND:,} bytes; put it in a file")
    return text


def _items(value: object) -> Template | tuple[Any, ...]:
    if not isinstance(value, list):
        return Template.bare(_text(value))
    if "${{" in as_text(value):
        raise ValueError("write either a plain list, or one expression that gives a list")
    if len(value) > MAX_ITEMS:
        raise ValueError(f"a step may have {MAX_ITEMS:,} items")
    return tuple(value)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value or []


_Id = Annotated[str, _matching(r"[a-z0-9_][a-z0-9_-]{0,63}", "letters, digits, _ and -")]
_Name = Annotated[str, _matching(r"[a-z_][a-z0-9_]{0,63}", "letters, digits and _")]
_Seconds = Annotated[float, PlainValidator(_seconds)]
_Command = Annotated[str, PlainValidator(_command)]
_Template = Annotated[Template, PlainValidator(lambda value: Template(_text(value)))]
_Condition = Annotated[Template, PlainValidator(lambda value: Template.bare(_text(value)))]
_Priority = Annotated[int, Field(ge=-100, le=100)]
_Lower = BeforeValidator(_lower)


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, value: object) -> object:
        """An empty key is as good as none, unless that would let the step do more."""
        if not isinstance(value, dict):
            return value
        known = {field.alias or name for name, field in cls.model_fields.items()}
        empty = {key for key in known if value.get(key, "") is None}
        for key in sorted(empty & {"if", "each", "until", "skill"}):
            raise ValueError(f"`{key}` is empty")
        return {key: inner for key, inner in value.items() if key not in empty}


def _truth(value: object) -> bool:
    return _TRUTHS[str(value).strip().lower()]


def _list(value: object) -> list[Any]:
    found = decoded(value if isinstance(value, str) else as_text(value))
    if not isinstance(found, list):
        raise ValueError
    return list(decoded(as_text(found)))


_TYPES: dict[str, tuple[Callable[[object], Any], str]] = {
    "text": (lambda value: as_text(_text(value)), "text"),
    "number": (number, "a number"),
    "boolean": (_truth, "true or false"),
    "list": (_list, 'a list, as in ["a", "b"]'),
}


class Input(_Model):
    """A declared input of a workflow."""

    type: Annotated[Literal["text", "number", "boolean", "list"], _Lower] = "text"
    default: Any = None
    description: str = ""

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: object) -> object:
        """`name: value` is short for an input with that default."""
        if isinstance(value, dict):
            return value
        return {"default": value, "type": "list" if isinstance(value, list) else "text"}

    @model_validator(mode="after")
    def _default_fits(self) -> Self:
        if self.default is not None:
            self.typed(self.default)
        return self

    def typed(self, value: object) -> Any:
        convert, wanted = _TYPES[self.type]
        try:
            return convert(value)
        except (KeyError, TypeError, ValueError, RecursionError):
            raise ValueError(f"it must be {wanted}, of at most 1 MiB") from None


class Until(_Model):
    """A step's loop: it repeats until this check passes."""

    run: _Command | None = None
    condition: _Condition | None = Field(None, alias="if")
    max: int = Field(ge=1, le=100)
    delay: _Seconds = 0

    @model_validator(mode="after")
    def _one_check(self) -> Self:
        if (self.run is None) == (self.condition is None):
            raise ValueError("give it one check: either `run` or `if`")
        return self


class Step(_Model):
    """One step, as the file defines it."""

    id: _Id
    needs: Annotated[tuple[_Id, ...], BeforeValidator(_listed)] = ()
    run: _Command | None = None
    agent: _Template | None = None
    approve: _Template | None = None
    skill: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_text)] | None = None
    condition: _Condition | None = Field(None, alias="if")
    join: Annotated[Literal["all", "any"], _Lower] = "all"
    each: Annotated[Template | tuple[Any, ...], PlainValidator(_items)] | None = None
    values: dict[_Name, _Template] = Field({}, alias="with", max_length=100)
    stdin: _Template | None = None
    retries: int = Field(0, ge=0, le=20)
    backoff: _Seconds = 1
    timeout: _Seconds | None = None
    priority: _Priority = 0
    repeatable: bool = False
    may_fail: bool = False
    until: Until | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(part is not None for part in (self.run, self.agent, self.approve)) != 1:
            raise ValueError(f"step {self.id} needs exactly one of `run`, `agent` and `approve`")
        if (text := self.agent or self.approve) and not text.source.strip():
            raise ValueError(f"the `{self.kind}` of step {self.id} is empty")
        has_command = self.run or (self.until and self.until.run)
        unused = {"with": self.values and not has_command, "stdin": self.stdin and not self.run}
        if self.approve:
            unused |= {key: getattr(self, key) for key in ("skill", "retries", "until")}
        if key := next((key for key, is_set in unused.items() if is_set), None):
            raise ValueError(f"step {self.id} is an `{self.kind}` step, which takes no `{key}`")
        return self

    @property
    def kind(self) -> str:
        return "run" if self.run else "agent" if self.agent else "approve"

    def data(self) -> Iterator[tuple[tuple[str, ...], Template]]:
        """The templates whose values reach a command, a model or a person, with their keys."""
        for key in ("agent", "approve", "stdin", "each"):
            if isinstance(template := getattr(self, key), Template):
                yield (key,), template
        yield from ((("with", name), template) for name, template in self.values.items())

    def templates(self) -> Iterator[tuple[tuple[str, ...], Template]]:
        yield from self.data()
        if self.condition:
            yield ("if",), self.condition
        if self.until and self.until.condition:
            yield ("until", "if"), self.until.condition

    def same_work_as(self, other: "Step") -> bool:
        return all(value == getattr(other, key) for key, value in self if key != "needs")


class Workflow(_Model):
    """A validated workflow file."""

    version: Literal["1"] = "1"
    name: Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_text)]
    description: str = ""
    inputs: dict[_Name, Input] = Field({}, max_length=100)
    outputs: dict[_Name, _Template] = Field({}, max_length=100)
    steps: tuple[Step, ...] = Field(max_length=MAX_STEPS)
    parallel: int = Field(4, ge=1, le=MAX_PARALLEL)
    timeout: _Seconds | None = None
    priority: _Priority = 0
    on_failure: Annotated[
        tuple[Annotated[Literal["revise", "undo"], _Lower], ...], BeforeValidator(_listed)
    ] = ()

    @property
    def uses_model(self) -> bool:
        return "revise" in self.on_failure or any(step.agent for step in self.steps)

    def filled(self, given: dict[str, Any]) -> dict[str, Any]:
        """A value of the right type for each input. Raises a `ValueError` that names the cause."""
        values = {}
        for name, wanted in self.inputs.items():
            if (value := given.get(name, wanted.default)) is None:
                raise ValueError(f"the input {name} has no default; pass --input {name}=VALUE")
            try:
                values[name] = wanted.typed(value)
            except ValueError as error:
                raise ValueError(f"the input {name}: {error}") from None
        return values
