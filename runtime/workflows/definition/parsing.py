"""Parses a workflow's text into its definition, or raises an error with file and line."""

import graphlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from fumehood.policy import PolicyError
from fumehood.policy.files.document import read_yaml
from fumehood.policy.files.models import unknown
from fumehood.runtime.errors import FumehoodError, explained

from .expressions import Template
from .schema import MAX_FAN_OUTS, Input, Step, Until, Workflow

MAX_BYTES = 1 << 20
_MAX_VALUES = 50_000
FIELDS = ("state", "status", "output", "tail")
"""What an expression may ask of a step."""
_Fault = tuple[Sequence[str | int], str]


def read_source(file: str | os.PathLike[str]) -> str:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FumehoodError(f"{file}: a workflow may be at most 1 MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise FumehoodError(f"{file}: cannot read this workflow: {error.strerror}") from None
    except UnicodeError:
        raise FumehoodError(f"{file}: this is not plain UTF-8 text; save it as that") from None


@explained()
def parse(source: str, file: str, find_skill: Callable[[str], object] | None = None) -> Workflow:
    """`find_skill` raises a `FumehoodError` for a skill that a step cannot have."""
    if len(source) > MAX_BYTES:
        raise PolicyError("a workflow may be at most 1 MiB", file)
    document = read_yaml(source, file)
    if not isinstance(document.value, dict):
        raise PolicyError("a workflow is a mapping with `name` and `steps`", file, document.line)
    plain = document.plain()
    if document.size > _MAX_VALUES or _characters(plain) > MAX_BYTES:
        cause = f"a workflow may have {_MAX_VALUES:,} values and 1 MiB of text, counting aliases"
        raise PolicyError(cause, file, document.line)
    try:
        workflow = Workflow.model_validate(plain)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda e: e["type"] == "missing")
        raise PolicyError(_cause(first), file, document.line_of(first["loc"])) from None
    for location, cause in _faults(workflow, find_skill):
        raise PolicyError(cause, file, document.line_of(location))
    return workflow


def _characters(value: object) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _characters(inner) for key, inner in value.items())
    return sum(map(_characters, value)) if isinstance(value, list) else len(str(value))


def _cause(error: Any) -> str:
    location = error["loc"][:-2] if "[key]" in error["loc"] else error["loc"]
    *above, name = ["", *(key for key in location if isinstance(key, str))]
    match error["type"]:
        case "extra_forbidden" if name == "env":
            return 'there is no `env`: with: {name: VALUE} gives a command "$INPUT_NAME"'
        case "extra_forbidden":
            models: dict[str, Any] = {"": Workflow, "steps": Step, "until": Until}
            fields = (Input if "inputs" in above else models[above[-1]]).model_fields
            if error["input"] is None and "steps" in above:
                return f"unknown key {name!r}; within {{ }}, text that has a comma needs quotes"
            return unknown("key", name, [field.alias or key for key, field in fields.items()])
        case "missing":
            return f"`{name}` is missing"
        case "dict_type" | "model_type":
            return f"`{name}` needs keys with values here"
        case "tuple_type":
            return f"`{name}` needs a list here"
        case "literal_error" if name == "version":
            return "this fumehood reads a workflow of version 1"
    cause: str = error["msg"].removeprefix("Value error, ").replace("Tuple", "The list")
    return cause if cause.startswith(("step ", "`")) else f"`{name}`: {cause}"


def ancestors(workflow: Workflow) -> dict[str, set[str]]:
    """Each step's transitive dependencies, in topological order."""
    needs = {step.id: step.needs for step in workflow.steps}
    found: dict[str, set[str]] = {}
    for name in graphlib.TopologicalSorter(needs).static_order():
        found[name] = set(needs[name]).union(*(found[need] for need in needs[name]))
    return found


def _faults(workflow: Workflow, find_skill: Callable[[str], object] | None) -> Iterator[_Fault]:
    steps = workflow.steps
    if not steps:
        yield ("steps",), "there are no steps"
    if sum(step.each is not None for step in steps) > MAX_FAN_OUTS:
        yield ("steps",), f"at most {MAX_FAN_OUTS} steps may have `each`"
    ids = [step.id for step in steps]
    for index, step in enumerate(steps):
        if ids.index(step.id) != index:
            yield ("steps", index, "id"), f"two steps have the id {step.id!r}"
        for position, need in enumerate(step.needs):
            if need not in ids:
                yield ("steps", index, "needs", position), unknown("step", need, ids)
    try:
        above = ancestors(workflow)
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        yield ("steps", ids.index(cycle[0]), "needs"), f"a cycle: {' needs '.join(cycle)}"
        return
    known: dict[str, Sequence[str] | None] = {"inputs": list(workflow.inputs), "steps": ids}
    for index, step in enumerate(steps):
        for location, template in step.templates():
            names = known | _own_names(step, location[0])
            for cause in _misnamed(template, names, above[step.id]):
                yield ("steps", index, *location), cause
    for name, template in workflow.outputs.items():
        yield from ((("outputs", name), cause) for cause in _misnamed(template, known, set(ids)))
    for skill, index in {step.skill: index for index, step in enumerate(steps)}.items():
        try:
            if skill and find_skill:
                find_skill(skill)
        except FumehoodError as error:
            yield ("steps", index, "skill"), str(error)


def _own_names(step: Step, key: str) -> dict[str, Sequence[str] | None]:
    if key in ("if", "each"):
        return {}
    names: dict[str, Sequence[str] | None] = {"item": None} if step.each is not None else {}
    if step.until:
        names |= {"round": None, "last": FIELDS} | ({"check": FIELDS} if step.until.run else {})
    return names


def _misnamed(
    template: Template, names: Mapping[str, Sequence[str] | None], finished: set[str]
) -> Iterator[str]:
    for name, *keys in template.paths:
        if name not in names:
            yield unknown("name", name, list(names))
        elif (fields := names[name]) is not None and keys and keys[0] not in fields:
            dashed = next((f for f in fields if f.startswith(f"{keys[0]}-")), None)
            kind = {"steps": "step", "inputs": "input"}.get(name, "field")
            yield f"write steps['{dashed}']" if dashed else unknown(kind, keys[0], fields)
        elif name == "steps" and not keys:
            yield "name the step, as in steps.test.output"
        elif name == "steps" and keys[0] not in finished:
            yield f"step {keys[0]} may not have run by then; add it to `needs`"
        elif name == "steps" and keys[1:] and keys[1] not in FIELDS:
            yield unknown("field", keys[1], FIELDS)
