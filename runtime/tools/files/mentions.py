"""`@file` in a text: finding the paths that it names, and completing one."""

import heapq
import os
import re
from collections.abc import Iterable

from fumehood.runtime.state.policies import user_home
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

MOST_MENTIONS = 100
_MOST_SUGGESTED = 15
_MENTION = re.compile(r'(?<![\w@])@(?:"([^"\n]{1,1000})"|([^\s"\x1b\\]{1,1000}))')
_GENERATED = re.compile(
    r"(?:^|/)(?:\.git|node_modules|__pycache__|\.?venv|target|\.\w+_cache)(?:/|$)"
)


def mentions_in(text: str, folder: str) -> list[str]:
    """Absolute paths. A word counts with and without the punctuation at its end."""
    words = (quoted or plain for quoted, plain in _MENTION.findall(text))
    forms = (form for w in words for form in (w, w.rstrip(".,;:!?)'`").partition("#")[0]) if form)
    paths = (os.path.join(folder, _expanded(f)) for f in forms if "\0" not in f)
    return list(dict.fromkeys(map(os.path.normpath, paths)))[:MOST_MENTIONS]


def _expanded(word: str) -> str:
    """A sandbox has the home folder under its real path."""
    return user_home() + word[1:] if word.startswith("~/") else word


def shown_paths(reader: ViewReader) -> list[str]:
    """The workspace's paths that are neither hidden nor generated. A folder's ends in a slash."""
    try:
        folders = reader.view().trees[""].folders
    except NeedsSandboxError:
        return []
    return [
        f"{folder}/{name}".lstrip("/") + ("/" if kind == "d" else "")
        for folder, listing in folders.items()
        if not _GENERATED.search(folder)
        for name, kind in listing.kinds.items()
        if kind in "fdl" and name != ".git" and name.isprintable()
    ]


def best_matches(paths: Iterable[str], query: str) -> list[str]:
    """Best are paths that start so, then names that do, then those that hold its letters."""
    query = query[:200].removeprefix("./").lower()
    letters = re.compile("".join(f"[^{re.escape(c)}]*+{re.escape(c)}" for c in query))

    def rank(path: str) -> tuple[bool, bool, bool, int, str]:
        low = path.lower()
        name = low.rstrip("/").rpartition("/")[2]
        return (
            not low.startswith(query),
            not name.startswith(query),
            query not in low,
            len(low),
            low,
        )

    return heapq.nsmallest(
        _MOST_SUGGESTED, (p for p in paths if letters.match(p.lower())), key=rank
    )
