"""Matching paths against the built-in lists, at any depth and in any letter case.

No large regular expression is compiled, as that would take longer than a call's verdicts.
"""

import re
from collections.abc import Iterable
from functools import cache, cached_property

from fumehood.frozen import frozen

from .paths import glob_matches, literals_of

_WORD = "(?:bak|bkp?|backup|old|orig|original|save|saved|prev|copy|tmp|rej)"
_AFFIX = (
    # `x.bak`, `x_old2`, `x.2024-01-31`, `x.~1~`, `x~`, and JetBrains' `x___jb_old___`.
    rf"(?<=[^/])(?:[._-](?:{_WORD}\d{{0,14}}|\d{{1,14}})|\.~\d+~|~|___jb_\w{{3}}___)(?=/)"
    # `x copy 2`, `x - Copy.json`, `x (1).json`, `x (copy).json`.
    r"|(?: (?:- )?copy(?: \d+)?| \d| ?\((?:\d+|(?:\w+ )?copy(?: \d+)?)\))(?=(?:\.\w+)?/)"
    r"|(?<=/)copy of "
)
_SWAP = r"/(?:#([^/]+)#|\.([^/]+)\.(?:sw[a-p]|un~|kate-swp))/\Z"
_MAX_AFFIXES = 8


@frozen
class Row:
    """Space-separated globs, their exceptions, and the reason that they are listed."""

    why: str
    globs: str
    unless: str = ""


class Table:
    """One list. With `backups`, a backup or swap file counts as its original."""

    def __init__(self, rows: Iterable[Row], *, backups: bool = False) -> None:
        self._rows, self._backups = tuple(rows), backups

    @cached_property
    def _by_hint(self) -> dict[str, list[tuple[str, Row]]]:
        """Each glob, under a text that is in every path that it matches, and in their backups."""
        found: dict[str, list[tuple[str, Row]]] = {}
        for row in self._rows:
            for glob in row.globs.lower().split():
                pieces = "/".join(literals_of(glob)).split("/")
                stems = (piece.rpartition(".")[0] or piece for piece in pieces)
                found.setdefault(max(stems, key=len), []).append((glob, row))
        return found

    def may_list(self, path: str) -> bool:
        """A fast filter, which ignores the exceptions."""
        return bool(self._matches(path))

    def why(self, path: str) -> str | None:
        for name, row in self._matches(path):
            if not any(_is_match(glob, name) for glob in row.unless.lower().split()):
                return row.why
        return None

    def _matches(self, path: str) -> list[tuple[str, Row]]:
        path = folded(path)
        if not (hints := [hint for hint in self._by_hint if hint in path]):
            return []
        names = originals(path) if self._backups else (path,)
        globs = (pair for hint in hints for pair in self._by_hint[hint])
        return [(name, row) for glob, row in globs for name in names if _is_match(glob, name)]


def _is_match(glob: str, path: str) -> bool:
    whole = f"/{path}/"
    return all(text in whole for text in _literals(glob)) and glob_matches(f"**/{glob}", path)


@cache
def _literals(glob: str) -> list[str]:
    return literals_of(glob.removesuffix("/**"))


def folded(text: str) -> str:
    """In lower case, also where Unicode folds another letter into ASCII."""
    if text.isascii():
        return text.lower()
    return text.replace("\u0130", "i").replace("\u0131", "i").casefold()


def originals(path: str) -> tuple[str, ...]:
    """What `path` may be a backup or swap file of. That is the path itself, if it is neither."""
    text = f"/{path}/"
    if swap := re.search(_SWAP, text, re.IGNORECASE):
        folder = text[: swap.start()]
        # Vim adds no second dot, so `.env.swp` belongs to `env` or to `.env`.
        names = [swap[1]] if swap[1] else [swap[2], f".{swap[2]}"]
        return tuple(_without_affixes(f"{folder}/{name}/") for name in names)
    return (_without_affixes(text),)


def _without_affixes(text: str) -> str:
    for _ in range(_MAX_AFFIXES):
        text, count = re.subn(_AFFIX, "", text, flags=re.IGNORECASE)
        if not count:
            break
    return text[1:-1]
