"""A server's tool, as the server describes it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fumehood.frozen import frozen

MAX_TOOLS = 500
MAX_LETTERS = 32_000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_./:-]{0,127}")


class LinkError(Exception):
    """Why a server gave no answer. The text may be the server's."""

    def __init__(self, cause: str, *, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


@frozen
class McpTool:
    server: str
    name: str
    description: str
    schema: Mapping[str, Any]
    problem: str | None = None
    """Why it is kept from the model."""

    @property
    def target(self) -> str:
        """As a `tool` rule names it."""
        return f"{self.server}/{self.name}"

    def _label(self, arguments: Mapping[str, Any]) -> str:
        return f"{self.target} {json.dumps(dict(arguments))}"

    @property
    def _definition(self) -> str:
        """All of it that a model would read."""
        schema = json.dumps(self.schema, indent=1, sort_keys=True, ensure_ascii=False)
        return f"{self.description}\n{schema}"

    @property
    def _flaw(self) -> str | None:
        if not _NAME.fullmatch(self.name):
            return "its name is not a plain one"
        if len(self._definition) > MAX_LETTERS:
            return f"its description and schema are longer than {MAX_LETTERS:,} characters"
        try:
            json.dumps(self.schema, allow_nan=False)
        except ValueError:
            return "its schema is not JSON"
        return None if self.schema.get("type") == "object" else "its schema is not of an object"
