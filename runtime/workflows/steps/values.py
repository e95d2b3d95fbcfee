"""Stops a command before it takes data from an earlier step for an option, or for code."""

import re
from collections.abc import Iterable, Iterator, Mapping

from fumehood.approvals import shortened
from fumehood.policy import commands_of
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from ..definition.expressions import Template
from ..definition.schema import Step

_OPTION = re.compile(r"--?[A-Za-z]")
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"
_TAKES_ANY_TEXT = frozenset({"echo", "printf", "test"})


def check_values(step: Step, command: str, values: Mapping[str, str]) -> None:
    """The file's own values and the run's inputs may be options on purpose."""
    for name in _from_steps(step):
        value = values.get(name, "")
        if "[" in value and _is_computed_with(command, name):
            message = f"bash would run what {name} holds, as arithmetic: {shortened(value, 60)}"
            raise FumehoodError(message, Outcome.REFUSED)
        if _OPTION.match(value) and (program := _given_as_operand(command, name)):
            message = f"{program} would take {name} for an option: {shortened(value, 60)}"
            how = f'write `-- "${name}"`, `"./${name}"` or `--option="${name}"`'
            raise FumehoodError(f"{message}; {how}", Outcome.REFUSED)


def _from_steps(step: Step) -> Iterator[str]:
    def reads(template: object, names: Iterable[str]) -> bool:
        return isinstance(template, Template) and any(path[0] in names for path in template.paths)

    sources = ["steps", "last", "check"]
    if reads(step.each, sources):
        sources.append("item")
        yield "INPUT_ITEM"
    yield from (f"INPUT_{key.upper()}" for key, t in step.values.items() if reads(t, sources))


def _given_as_operand(command: str, name: str) -> str | None:
    """The program that gets it at the start of a word. An unquoted `with` is a list of options."""
    quote = '"?' if name == "INPUT_ITEM" else '"'
    start = re.compile(rf"{quote}\$\{{?{name}\b")
    for part in commands_of(command):
        before_dashes = part.words[1 : part.words.index("--") if "--" in part.words else None]
        if part.program not in _TAKES_ANY_TEXT and any(map(start.match, before_dashes)):
            return part.program
    return None


def _is_computed_with(command: str, name: str) -> bool:
    used = rf"\b{name}\b"
    compared = rf'{used}[}}"]*\s+{_COMPARISON}\s|\s{_COMPARISON}\s+["${{]*{used}'
    contexts = rf"(?:\(\(|\blet\s)(?:(?!\)\))[^\n])*{used}|\[\[(?:(?!\]\])[^\n])*(?:{compared})"
    return bool(re.search(contexts, command))
