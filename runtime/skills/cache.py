"""JSON files in the state's `cache` folder. A missing or damaged one is just a cache miss."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fumehood.sandbox.scratch import write_atomically

_VERSION = 4
T = TypeVar("T")


def read_cache(
    state: Path, name: str, parse: Callable[[dict[str, Any]], T], digest: str | None = None
) -> T | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads((state / "cache" / f"{name}.json").read_bytes())
        if document["version"] == _VERSION and document.get("digest") == digest:
            return parse(document)
    return None


def write_cache(state: Path, name: str, document: dict[str, Any]) -> None:
    if (state / "scratch").is_dir():  # Reading skills must not create a state folder.
        with contextlib.suppress(OSError):
            data = json.dumps({"version": _VERSION, **document}).encode()
            write_atomically(state / "cache" / f"{name}.json", data)
