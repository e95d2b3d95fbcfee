"""Reading a small, user-written YAML file into a pydantic model."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, StringConstraints, ValidationError

from fumehood.policy.files.document import Node, read_yaml
from fumehood.runtime.errors import FumehoodError, explained

MAX_BYTES = 1 << 20
M = TypeVar("M", bound=BaseModel)


def _as_list(value: object) -> object:
    return () if value is None else [value] if isinstance(value, str) else value


StringList = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...],
    BeforeValidator(_as_list),
]
"""A list of strings, or a single string."""


def read_yaml_model(file: str, model: type[M]) -> tuple[Node, M]:
    try:
        with open(file, "rb") as opened:
            data = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise FumehoodError(f"{file} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise FumehoodError(f"{file}: it may be at most {MAX_BYTES >> 20} MiB")
    with explained():
        document = read_yaml(data, file)
    try:
        return document, model.model_validate(document.plain())
    except ValidationError as error:
        # A misspelt key is also reported as a missing one, which is less helpful.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        why = {
            "extra_forbidden": "there is no such key",
            "model_type": "expected lines such as `key: value`",
            "dict_type": "expected lines such as `key: value`",
            "tuple_type": "expected a list",
            "string_type": "expected text; if it has a colon, put it in quotes",
        }.get(first["type"], first["msg"].removeprefix("Value error, "))
        where = ".".join(map(str, first["loc"]))
        line = document.line_of(first["loc"])
        problem = f"{where}: {why}" if where else why
        raise FumehoodError(f"{file}:{line}: {problem}") from None
