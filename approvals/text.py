"""Untrusted text, made safe for a terminal."""

import re
import unicodedata

from fumehood.lazy_regex import lazy_regex

_SUSPECT = lazy_regex(r"[^\x20-\x7e]")
# Letters and marks by their category, but drawn as nothing at all.
_BLANK = lazy_regex("[\u034f\u115f\u1160\u2800\u3164\uffa0\U000e0100-\U000e01ef]")
_WIDE_IN_LIBC = lazy_regex(
    "[\u2630-\u2637\u268a-\u268f\u3248-\u324f\u4dc0-\u4dff\U0001d300-\U0001d376]"
)


def visible(text: str) -> str:
    """One line, in which every control or invisible character is escaped."""
    return _SUSPECT.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    character = found[0]
    if character.isprintable() and not _BLANK.match(character):
        return character
    if "\udc80" <= character <= "\udcff":  # A byte that was not UTF-8.
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def shortened(text: str, length: int) -> str:
    text = visible(text[: length + 1])
    return text if len(text) <= length else text[: length - 1] + "…"


def elided(text: str, length: int = 160) -> str:
    """Without its middle, since a path ends with what matters most. It is not escaped."""
    half = length // 2
    return text if len(text) <= length else f"{text[:half]}…{text[half + 1 - length :]}"


def pieces(raw: str, width: int) -> list[str]:
    """A line of untrusted text as rows of at most so many cells."""
    text = visible(raw.expandtabs(4))
    if text.isascii():
        return [text[start : start + width] for start in range(0, len(text), width)] or [""]
    rows, start, used = [], 0, 0
    for at, cells in enumerate(map(_most_cells, text)):
        if used + cells > width and at > start:
            rows.append(text[start:at])
            start, used = at, 0
        used += cells
    return [*rows, text[start:]]


def _most_cells(character: str) -> int:
    """Terminals differ, and a row that is wider than was thought goes on in the first column."""
    if unicodedata.category(character) in ("Mn", "Me"):
        return int(character == "\ufe0f")  # It may make the one before it wide.
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return 2 if is_wide or _WIDE_IN_LIBC.match(character) else 1
