"""Reading a JSON file of settings. No error quotes it."""

import json
import os
import stat
from typing import Any

from fumehood.runtime.errors import FumehoodError

MAX_BYTES = 2 << 20
_MAX_DEPTH = 50


def bytes_at(file: str, most: int = MAX_BYTES, *, is_own: bool = True) -> bytes | None:
    """None if it is not there. Only the person may name a pipe, as with `<(...)`."""
    try:
        with open(os.open(file, os.O_RDONLY | (0 if is_own else os.O_NONBLOCK)), "rb") as opened:
            if not (is_own or stat.S_ISREG(os.fstat(opened.fileno()).st_mode)):
                raise FumehoodError(f"{file} is not a regular file")
            data = opened.read(most + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FumehoodError(f"{file} cannot be read: {error.strerror}") from None
    if len(data) > most:
        raise FumehoodError(f"{file} is larger than {most >> 20} MiB")
    return data


def document_at(file: str, most: int = MAX_BYTES, *, is_own: bool = True) -> dict[str, Any]:
    return parsed(bytes_at(file, most, is_own=is_own) or b"", file)


def parsed(data: bytes, file: str) -> dict[str, Any]:
    def refuse(_: str) -> None:
        raise ValueError

    try:
        document = json.loads(data, parse_constant=refuse) if data.strip() else {}
    except json.JSONDecodeError as error:
        raise FumehoodError(f"{file}:{error.lineno}: this is not JSON: {error.msg}") from None
    except UnicodeError:
        raise FumehoodError(f"{file} is not UTF-8 text", fix="save it as UTF-8") from None
    except (RecursionError, ValueError):
        raise FumehoodError(f"{file} is nested too deeply, or has an unusable number") from None
    if not isinstance(document, dict):
        raise FumehoodError(f"{file}:1: expected a JSON object")
    level: list[Any] = [document]
    for _ in range(_MAX_DEPTH):
        inner = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        level = [one for one in inner if isinstance(one, dict | list)]
    if level:
        raise FumehoodError(f"{file} is nested more than {_MAX_DEPTH} deep")
    return document
