"""Matching `*`, with at most one backtrack per star."""

import re
from collections.abc import Sequence
from functools import lru_cache


def join_stars(pieces: Sequence[str], filler: str) -> str:
    """Join the regular expressions `pieces`, with any number of `filler` between them.

    Each inner piece is pinned to its earliest match, which is never wrong for a glob, so a
    hostile name cannot make matching take exponential time.
    """
    if len(pieces) == 1:
        return pieces[0]
    inner = "".join(f"(?>{filler}*?{piece})" for piece in pieces[1:-1])
    return f"{pieces[0]}{inner}{filler}*{pieces[-1]}"


@lru_cache(maxsize=4096)
def compiled(expression: str) -> re.Pattern[str]:
    return re.compile(expression, re.DOTALL)


def name_matches(pattern: str, name: str) -> bool:
    """`*` is any text. No expression is compiled: that costs more than many verdicts."""
    if "*" not in pattern:
        return pattern == name
    first, *inner, last = pattern.split("*")
    at, end = len(first), len(name) - len(last)
    if at > end or not name.startswith(first) or not name.endswith(last):
        return False
    for piece in inner:
        if (at := name.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True
