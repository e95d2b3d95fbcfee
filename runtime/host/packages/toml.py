"""Reading and writing the TOML of uv's and cargo's settings."""

import json
from collections.abc import Callable
from typing import Any

from .settings import Source

Table = dict[str, Any]
Convert = Callable[[tuple[str, ...], str], str | None]
"""Takes the keys that lead to a string. None drops it."""


def load(file: Source) -> Table:
    import tomllib

    return tomllib.loads(file.checked_text())


def converted(value: Any, convert: Convert, keys: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        parts = {key: converted(part, convert, (*keys, key)) for key, part in value.items()}
        kept = {key: part for key, part in parts.items() if part is not None}
        return kept if kept or not value or not keys else None
    if isinstance(value, list):
        items = (converted(item, convert, keys) for item in value)
        return [item for item in items if item is not None] or (None if value else [])
    return convert(keys, value) if isinstance(value, str) else value


def dumps(table: Table) -> str:
    return "".join(f"{_inline(key)} = {_inline(value)}\n" for key, value in table.items())


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)} = {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)  # A number or a date.
