"""The interfaces for adding tools: a tool, a provider of tools, and the context that they get."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from fumehood.frozen import frozen
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome, Result

from .messages import Tool
from .progress import Observer
from .providers.profile import Endpoint

A = TypeVar("A", bound=BaseModel)


@frozen
class FunctionTool:
    """A tool's definition, with the function that runs it."""

    name: str
    description: str
    schema: Mapping[str, Any]
    use: Callable[[dict[str, Any]], Result]
    """Takes the arguments as the model wrote them. The result's `stdout` is for the model."""
    resumes: bool = False
    """If it was stopped midway, it is called again and continues where it was."""
    aliases: tuple[str, ...] = ()
    """Other names by which a hook or a list of tools may mean it."""
    cwd: Callable[[], str | None] | None = None
    """Gives the folder in which its next use starts, if that is not the workspace."""


def definitions_of(tools: Iterable[FunctionTool]) -> list[Tool]:
    return [Tool(t.name, t.description, t.schema) for t in {t.name: t for t in tools}.values()]


def text_result(text: str, label: str = "") -> Result:
    stdout = text.encode(errors="replace")
    return Result(outcome=Outcome.APPLIED, command=label, status=0, stdout=stdout)


def nothing_ran(why: str) -> Result:
    return Result(outcome=Outcome.REFUSED, message=f"nothing ran: {why}.")


@cache  # Making a schema takes milliseconds, and each loop offers a dozen tools.
def defined(name: str, arguments: type[BaseModel]) -> Tool:
    schema = arguments.model_json_schema()
    description = " ".join(schema.pop("description").split())
    for part in (schema, *schema["properties"].values()):
        del part["title"]
    return Tool(name, description, schema)


def function_tool(name: str, arguments: type[A], run: Callable[[A], Result]) -> FunctionTool:
    def use(written: dict[str, Any]) -> Result:
        try:
            checked = arguments.model_validate(written)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return nothing_ran("; ".join(problems))
        return run(checked)

    kind: type = arguments
    tool = defined(name, kind)
    return FunctionTool(name, tool.description, tool.schema, use)


@frozen
class ToolContext:
    """What a tool knows of its loop: the conversation's own, a skill's, or a subagent's."""

    gate: Gate
    """Before a tool returns a subject's text, it must record that influence on this gate."""
    observer: Observer
    note: Callable[[str], None]
    is_stopped: Callable[[], object]
    """A tool that waits outside the gate gives up once this is true."""
    is_cancelled: Callable[[], bool]
    """Its subagent was cancelled, even while idle. Whatever that started must end too."""
    has_tool: Callable[[str], bool]
    models: Sequence[Endpoint]


class ToolProvider(Protocol):
    """A family of tools. It lives while the conversation is open, and threads share it."""

    def tools(self, context: ToolContext) -> list[FunctionTool]:
        """Must return the same definitions each time: they are in the cached prompt prefix."""

    def system_text(self, context: ToolContext) -> str:
        """Text for the system prompt. It is requested when a loop first starts, and stored."""

    def close(self) -> None: ...
