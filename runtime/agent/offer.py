"""A tool, as the loop is offered it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.result import Outcome, Result

from .messages import Tool

A = TypeVar("A", bound=BaseModel)


@frozen
class Offer:
    name: str
    description: str
    schema: Mapping[str, Any]
    use: Callable[[dict[str, Any]], Result]
    """Takes the arguments as the model wrote them. The result's `stdout` is for the model."""
    subjects: tuple[Subject, ...] = ()
    """Whose text that is. Once the tool has been used, they influence the conversation."""
    resumes: bool = False
    """If it was stopped midway, it is used again, and goes on by itself from where it was."""


def nothing_ran(why: str) -> Result:
    return Result(outcome=Outcome.REFUSED, message=f"nothing ran: {why}.")


@cache  # Making a schema takes milliseconds, and each loop offers a dozen tools.
def defined(name: str, arguments: type[BaseModel]) -> Tool:
    schema = arguments.model_json_schema()
    description = " ".join(schema.pop("description").split())
    for part in (schema, *schema["properties"].values()):
        del part["title"]
    return Tool(name, description, schema)


def offer_of(name: str, arguments: type[A], run: Callable[[A], Result]) -> Offer:
    def use(written: dict[str, Any]) -> Result:
        try:
            checked = arguments.model_validate(written)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return nothing_ran("; ".join(problems))
        return run(checked)

    kind: type = arguments
    tool = defined(name, kind)
    return Offer(name, tool.description, tool.schema, use)
