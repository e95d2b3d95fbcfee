"""Untrusted text, made safe for a terminal."""

import re

from fumehood.lazy_regex import lazy_regex

_SUSPECT = lazy_regex(r"[^\x20-\x7e]")
# Letters and marks by their category, but drawn as nothing at all.
_BLANK = lazy_regex("[\u034f\u115f\u1160\u2800\u3164\uffa0\U000e0100-\U000e01ef]")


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
    from rich.cells import chop_cells

    runs = (text[start : start + width * 50] for start in range(0, len(text), width * 50))
    return [piece for run in runs for piece in chop_cells(run, width)]
