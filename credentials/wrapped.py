"""Finding a value in base64 that is broken into lines, as `base64`, PEM and e-mail have it."""

import re
import string
from collections.abc import Callable

from .binding import MARKER

_DIGITS = f"{string.ascii_letters}{string.digits}+/_-*".encode()  # Stars are a redacted value.
_WIDTH = 56  # The usual ones are 60, 64 and 76.
_LINE = 200  # Enough for a line, also with a marker in it.
_AS_ZEROS, _FULL = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS)), b"0" * _WIDTH
_STEP = 8  # Every eighth byte is enough to rule most data out.
_PART = 4096  # How much is searched where it is not.
_SAMPLE = _FULL[: _WIDTH // _STEP]
_BREAK = rb"(?:\r?\n[ \t]*|\\n|\\r\\n)"
_BREAK_OR_ITS_START = re.compile(_BREAK + rb"|(?:\r|\\r\\?|\\)\Z")


def joined(data: bytes) -> bytes:
    """Without line breaks and indentation. Empty if no line can be wrapped base64."""
    if not _has_line(data) and not MARKER.search(data, 0, _LINE):
        return b""
    if b"\\" in data:  # As in a JSON string.
        data = data.replace(b"\\r\\n", b"").replace(b"\\n", b"")
    return data.translate(None, b"\r\n \t")


def _has_line(data: bytes) -> bool:
    """Whether it has `_WIDTH` digits in a row."""
    sample, at = data[::_STEP].translate(_AS_ZEROS), 0
    while (at := sample.find(_SAMPLE, at)) >= 0:
        part = data[max(at - 1, 0) * _STEP : at * _STEP + _PART + _WIDTH]
        if _FULL in part.translate(_AS_ZEROS):
            return True
        at += _PART // _STEP
    return False


def replace(data: bytes, form: bytes, marker: bytes | None) -> bytes:
    """Only where a line break is inside `form`. With no marker, stars take its place."""

    def hidden(found: re.Match[bytes]) -> bytes:
        if found[0] == form:
            return form
        return marker or re.sub(rb"(\s|\\[rn])|.", lambda part: part[1] or b"*", found[0])

    return re.sub((_BREAK + b"?").join(re.escape(bytes([byte])) for byte in form), hidden, data)


def open_end(data: bytes, longest: int, unbroken: Callable[[bytes], int]) -> int:
    """The length of the end that may start a wrapped value. `unbroken` gives it for one line."""
    end = data[-2 * longest - _LINE :]
    flat, breaks = _BREAK_OR_ITS_START.subn(b"", end)
    if not (breaks and (held := unbroken(flat))):
        return 0
    start, first = len(end) - held, 0
    for found in reversed(list(_BREAK_OR_ITS_START.finditer(end))):
        if found.end() > start:
            start, first = start - len(found[0]), found.start()
    line = line_end(end, first)
    return len(end) - start if len(line) == _WIDTH or line.startswith(b"[") else 0


def line_end(data: bytes, at: int) -> bytes:
    """As much of the text before `at` as shows whether a line break there would be in base64."""
    line = data[max(at - _LINE, 0) : at]
    rest = line.rstrip(_DIGITS)
    marker = MARKER.fullmatch(rest, max(rest.rfind(b"["), 0))
    return line[marker.start() :] if marker else line[len(rest) :][-_WIDTH:]
