"""A server's tools, and the pins that reveal a change to their definitions.

Only an approval adds a pin, even for the first listing: nobody has reviewed that text before.
"""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.result import Image, Result

MAX_TOOLS = 500
MAX_CHARACTERS = 32_000
PROMPTS, LIST_RESOURCES, READ_RESOURCE = "prompts/", "resources/list", "resources/read"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_./:-]{0,127}")
_KEPT = 8  # A description may name the workspace, and so differ from one to the next.
_WORDS = {"-": "was", "+": "now", " ": "   "}


class Answer(NamedTuple):
    """What a server has said to one use."""

    text: str
    is_error: bool
    whole: dict[str, Any]
    """As the protocol has it, and not redacted."""
    images: tuple[Image, ...] = ()


class ServerError(Exception):
    """A server gave no answer. The message may be the server's own text."""

    def __init__(self, cause: str, *, timed_out: bool = False, needs_login: bool = False) -> None:
        super().__init__(cause)
        self.timed_out, self.needs_login = timed_out, needs_login


class ResultError(FumehoodError):
    """Carries the whole result of the call that did not go through."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.message, result.outcome, dict(result.hints).get("fix", ""))
        self._result = result

    @property
    def result(self) -> Result:
        return self._result


@frozen
class McpTool:
    """A tool, as its server describes it."""

    server: str
    name: str
    description: str
    schema: Mapping[str, Any]
    problem: str | None = None
    """Why it is not offered to the model."""
    kind: str = "tool"
    """A server's `instructions`, each `prompt`, and listing or reading a `resource` are judged as
    tools are."""

    @property
    def target(self) -> str:
        """Its name in a `tool` rule."""
        return f"{self.server}/{self.name}"

    def label(self, arguments: Mapping[str, Any]) -> str:
        return f"{self.target} {json.dumps(dict(arguments))}"

    @property
    def definition(self) -> str:
        """All the text of it that a model would read."""
        schema = json.dumps(self.schema, indent=1, sort_keys=True, ensure_ascii=False)
        return f"{self.description}\n{schema}"

    @property
    def defect(self) -> str | None:
        if not _NAME.fullmatch(self.name):
            return "its name is not a plain one"
        if len(self.definition) > MAX_CHARACTERS:
            return f"its description and schema are longer than {MAX_CHARACTERS:,} characters"
        try:
            json.dumps(self.schema, allow_nan=False)
        except ValueError:
            return "its schema is not JSON"
        return None if self.schema.get("type") == "object" else "its schema is not of an object"


class _Record(BaseModel):
    version: int = Field(1, ge=1, le=1)
    tools: dict[str, list[str]]


class Pins:
    """One server's pins, keyed by name and source: an update or a new argument keeps them."""

    def __init__(self, state: Path, server: Subject) -> None:
        key = hashlib.sha256(ascii((server.name, server.source)).encode()).hexdigest()[:24]
        self._file = state / "mcp" / f"tools-{key}.json"

    def changed(self, tools: list[McpTool]) -> list[McpTool]:
        """The tools that are new, or whose definition has changed."""
        known, theirs = self._read(), (tool for tool in tools if tool.kind != "resource")
        return [tool for tool in theirs if tool.definition not in known.get(tool.name, ())]

    def difference(self, tools: Iterable[McpTool]) -> str:
        known, lines = self._read(), []
        for tool in tools:
            before = "".join(known.get(tool.name, [])[-1:]).split("\n")
            diff = difflib.unified_diff(before, tool.definition.split("\n"), lineterm="")
            lines += [f"{tool.target} {'has changed' if tool.name in known else 'is new'}:"]
            lines += [f" {_WORDS[row[0]]} {row[1:]}" for row in list(diff)[2:] if row[0] != "@"]
        return "\n".join(lines)

    def accept(self, tools: Iterable[McpTool]) -> None:
        known = self._read()
        for tool in tools:
            known[tool.name] = [*known.get(tool.name, ()), tool.definition][-_KEPT:]
        self._file.parent.mkdir(exist_ok=True)
        replace_file(self._file, json.dumps({"version": 1, "tools": known}).encode())

    def _read(self) -> dict[str, list[str]]:
        try:
            return _Record.model_validate_json(self._file.read_bytes()).tools
        except FileNotFoundError:
            return {}
        except ValidationError:
            fix = "upgrade fumehood; or delete the file, which accepts the tools as they now are"
            raise FumehoodError(f"{self._file} is damaged, or too new", fix=fix) from None
