"""Reading Codex's settings on the host, and writing TOML. The host's files are never changed."""

import contextlib
import json
import os
import tomllib
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.policies import user_home

COMPANY = "/etc/codex"
Table = dict[str, Any]


def config_folder() -> str:
    """The host's. The program has its own at the same path."""
    named = os.environ.get("CODEX_HOME", "").strip()
    return os.path.abspath(os.path.expanduser(named)) if named else f"{user_home()}/.codex"


def parsed(data: bytes | None, file: str) -> Table:
    try:
        text = (data or b"").decode()
        value = json.loads(text or "{}") if file.endswith(".json") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FumehoodError(f"{file} cannot be read: {error}", fix="correct it") from None
    return table(value)


def document_at(file: str) -> Table:
    """Empty if there is none."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(file, "rb") as opened:
        return parsed(opened.read(), file)
    return {}


def table(value: object, *keys: str) -> Table:
    """The table that these keys lead to, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def merged(*layers: Mapping[str, Any]) -> Table:
    """A later layer wins, as in Codex."""
    whole: Table = {}
    for layer in layers:
        for key, value in layer.items():
            is_table = isinstance(value, dict)
            whole[key] = merged(table(whole, key), value) if is_table else value
    return whole


def override(text: str) -> Table:
    """What `-c KEY=VALUE` sets."""
    key, _, given = text.partition("=")
    value: Any = given.strip().strip("\"'")
    with contextlib.suppress(ValueError, RecursionError):
        value = tomllib.loads(f"x = {given}")["x"]
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    return table(value)


def as_toml(document: Mapping[str, Any]) -> bytes:
    lines = (f"{_inline(key)} = {_inline(value)}\n" for key, value in document.items())
    return "".join(lines).encode(errors="replace")


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(k)} = {_inline(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)
