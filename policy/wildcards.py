"""`*` as a regular expression that never backtracks more than once per star."""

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


def wildcard(pattern: str) -> str:
    """A regular expression for `pattern`, in which `*` is any text."""
    return join_stars([re.escape(piece) for piece in pattern.split("*")], ".")


@lru_cache(maxsize=32_768)
def compiled(expression: str) -> re.Pattern[str]:
    return re.compile(expression, re.DOTALL)


def name_matches(pattern: str, name: str) -> bool:
    if "*" not in pattern:
        return pattern == name
    return compiled(wildcard(pattern)).fullmatch(name) is not None
