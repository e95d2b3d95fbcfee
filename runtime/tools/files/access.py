"""Reading and writing whole files. Each is a call; a plain read needs no sandbox."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, InternalRequest
from fumehood.runtime.gate.reporting.outside_writes import has_lost_writes
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Streams
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

T = TypeVar("T")
MAX_FILE = 128 << 20
_SECONDS = 600
_MISSING, _FOLDER = 3, 4
_READ = f"""
    [ ! -d "$1" ] || exit {_FOLDER}
    [ -e "$1" ] || {{ cat -- "$1"; exit {_MISSING}; }}
    exec head -c {MAX_FILE + 1} -- "$1"
"""
_WRITE = """
    now=none; [ ! -e "$1" ] || now=$(sha256sum < "$1")
    case "$2" in any | "${now%% *}") ;; *) echo "The file just changed; read it again." >&2; exit 1
    esac
    mkdir -p -- "$(dirname -- "$1")" && cat > "$1"
"""


class CallFailedError(FumehoodError):
    """A file operation was refused or held, or has failed. The text is for the model."""

    def __init__(self, result: Result) -> None:
        said = result.stderr[-1000:].decode(errors="replace").strip()
        super().__init__("\n".join(filter(None, (said, result.summary()))), Outcome.REFUSED)
        self.is_interrupted = result.outcome is Outcome.INTERRUPTED


def _label(gate: Gate, tool: str, path: str) -> str:
    return f"{tool} {path.removeprefix(f'{gate.root}/')}"


def read_file(gate: Gate, path: str, tool: str = "read") -> bytes:
    """For any tool but `read` it is a first step, and its content is not redacted.

    Raises `FileNotFoundError`, `IsADirectoryError` or `CallFailedError`.
    """
    data = bytearray()

    def direct(reader: ViewReader, out: Callable[[bytes], object]) -> int:
        try:
            out(reader.read(path, MAX_FILE + 1))
        except (FileNotFoundError, NotADirectoryError):
            return _MISSING
        except OSError:
            raise NeedsSandboxError from None
        return 0

    argv, label = ("sh", "-c", _READ, "fumehood", path), _label(gate, tool, path)
    request = InternalRequest(argv, Streams(data.extend), _SECONDS, tool, label=label)
    result = gate.call(replace(request, prepares=tool != "read", direct=direct))
    if result.outcome is not Outcome.APPLIED or result.denials:
        raise CallFailedError(result)
    if result.status in (_MISSING, _FOLDER):
        raise (FileNotFoundError if result.status == _MISSING else IsADirectoryError)(path)
    if result.status:
        raise CallFailedError(result)
    if len(data) > MAX_FILE:
        raise FumehoodError(f"{path} has over {MAX_FILE >> 20} MiB", fix="use the shell")
    return bytes(data)


def digest_of(content: bytes | None) -> str:
    return "none" if content is None else hashlib.sha256(content).hexdigest()


def write_file(gate: Gate, path: str, data: bytes, tool: str, replaces: str = "any") -> Result:
    """`replaces` is `digest_of` what it must hold before. Raises `CallFailedError`."""
    argv, label = ("sh", "-c", _WRITE, "fumehood", path, replaces), _label(gate, tool, path)
    return whole(gate.call(InternalRequest(argv, Streams(stdin=data), _SECONDS, tool, label=label)))


def whole(result: Result) -> Result:
    """Raises `CallFailedError` unless all that the call wrote has landed."""
    is_done = result.outcome is Outcome.APPLIED and not result.status
    if not is_done or result.left_out or has_lost_writes(result):
        raise CallFailedError(result)
    return result


def with_reader(
    gate: Gate, label: str, use: Callable[[ViewReader], T], on_note: Callable[[str], object] = str
) -> T:
    """One call for many looks at the workspace, which no tool has asked for."""
    values: list[T] = []

    def direct(reader: ViewReader, _: object) -> int:
        values.append(use(reader))
        return 0

    result = gate.call(InternalRequest(("false",), Streams(), label=label, direct=direct))
    if not values:
        raise CallFailedError(result)
    for note in result.notes:
        on_note(note)
    return values[0]


def shown_text(reader: ViewReader, path: str, most: int, *, is_seen: bool = True) -> bytes | None:
    """None if a call would find no such file, or it is hidden or larger."""
    with contextlib.suppress(OSError, NeedsSandboxError):
        data = reader.read(path, most + 1, is_seen=is_seen)
        return data if len(data) <= most else None
    return None


def shown_names(reader: ViewReader, folder: str) -> dict[str, bool]:
    """Those that are not hidden, each with whether it leads to a folder."""
    with contextlib.suppress(OSError, NeedsSandboxError):
        kinds = reader.names(folder).items()
        return {
            name: kind == "d" or (kind == "l" and os.path.isdir(f"{folder}/{name}"))
            for name, kind in kinds
            if kind in "fdl"
        }
    return {}
