"""What a server's tools have said of themselves before, so that a change is noticed.

Only a person's yes adds to it, also for the first listing: nobody else has seen that text.
"""

import difflib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fumehood.policy import Subject
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.atomic import replace_file

from .tool import McpTool

_KEPT = 8  # A description may name the workspace, and so differ from one to the next.
_WORDS = {"-": "was", "+": "now", " ": "   "}


class _Record(BaseModel):
    version: int = Field(1, ge=1, le=1)
    tools: dict[str, list[str]]


class Pins:
    def __init__(self, state: Path, server: Subject) -> None:
        """They go by name and source, so neither an update nor another argument clears them."""
        key = hashlib.sha256(ascii((server.name, server.source)).encode()).hexdigest()[:24]
        self._file = state / "mcp" / f"tools-{key}.json"

    def changed(self, tools: list[McpTool]) -> list[McpTool]:
        """Those that are new, or say something else now."""
        known = self._read() or {}
        return [tool for tool in tools if tool._definition not in known.get(tool.name, ())]

    def difference(self, tools: Iterable[McpTool]) -> str:
        known, lines = self._read() or {}, []
        for tool in tools:
            before = "".join(known.get(tool.name, [])[-1:]).split("\n")
            diff = difflib.unified_diff(before, tool._definition.split("\n"), lineterm="")
            lines += [f"{tool.target} {'has changed' if tool.name in known else 'is new'}:"]
            lines += [f" {_WORDS[row[0]]} {row[1:]}" for row in list(diff)[2:] if row[0] != "@"]
        return "\n".join(lines)

    def accept(self, tools: Iterable[McpTool]) -> None:
        known = self._read() or {}
        for tool in tools:
            known[tool.name] = [*known.get(tool.name, ()), tool._definition][-_KEPT:]
        self._file.parent.mkdir(exist_ok=True)
        replace_file(self._file, json.dumps({"version": 1, "tools": known}).encode())

    def _read(self) -> dict[str, list[str]] | None:
        try:
            return _Record.model_validate_json(self._file.read_bytes()).tools
        except FileNotFoundError:
            return None
        except ValidationError:
            fix = "upgrade fumehood; or delete the file, which accepts the tools as they now are"
            raise FumehoodError(f"{self._file} is damaged, or too new", fix=fix) from None
