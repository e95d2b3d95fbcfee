"""`@file` in a prompt. The program attaches such a file before any hook is called.

So each file that the person may be naming gets a copy beforehand. When the prompt is known, those
that it does name are read through the gate, and the model is told of any that had no fresh copy.
"""

import contextlib
import heapq
import json
import os
import re
from collections.abc import Iterable

from fumehood.runtime.errors import FumehoodError
from fumehood.sandbox import within
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from ..calls.attribution import MAIN
from ..calls.files import shown_names, shown_text, with_reader
from ..outer.channels import Invocation
from ..program import Context
from .copies import Copies

SUGGEST = "fumehood-suggest"
_MENTION = re.compile(r'(?<![\w@])@(?:"([^"\n]{1,1000})"|([^\s"\x1b\\]{1,1000}))')
_MOST_FILES, _MOST_SUGGESTED, _MOST_LISTED = 100, 15, 1000
_MOST_BYTES, _MOST_TOLD = 32 << 20, 8000
_GENERATED = re.compile(
    r"(?:^|/)(?:\.git|node_modules|__pycache__|\.?venv|target|\.\w+_cache)(?:/|$)"
)


def mentions_in(text: str, folder: str) -> list[str]:
    """Absolute paths. A word counts with and without the punctuation at its end."""
    words = (quoted or plain for quoted, plain in _MENTION.findall(text))
    forms = (form for w in words for form in (w, w.rstrip(".,;:!?)'`").partition("#")[0]) if form)
    paths = (os.path.join(folder, os.path.expanduser(f)) for f in forms if "\0" not in f)
    return list(dict.fromkeys(map(os.path.normpath, paths)))[:_MOST_FILES]


class Mentions:
    """For the main agent's prompts."""

    def __init__(self, context: Context, copies: Copies) -> None:
        self._context, self._copies, self._root = context, copies, context.gate.root
        self._suggested: dict[str, None] = {}
        self._guessed: set[str] = set()
        self.cwd = self._root

    def prepare(self, text: str) -> None:
        """For what the person has typed or passed, before the program gets it."""
        paths, self._suggested = [*mentions_in(text, self.cwd), *self._suggested], {}
        if paths:
            with contextlib.suppress(FumehoodError):  # `read` then tells why.
                with_reader(
                    self._context.gate, "find mentioned files", lambda r: self._guess(r, paths)
                )

    def _guess(self, reader: ViewReader, paths: Iterable[str]) -> None:
        skeleton, redact = self._context.skeleton, self._context.gate.state.redactor.redact
        for path in (path for path in paths if self._copies.may_have(path)):
            if (data := shown_text(reader, path, _MOST_BYTES, is_seen=False)) is not None:
                skeleton.write(path, redact(data))
                self._guessed.add(path)
            for name, is_folder in list(shown_names(reader, path).items())[:_MOST_LISTED]:
                if is_folder:
                    skeleton.make_folder(f"{path}/{name}")
                elif name not in skeleton.names(path) and self._copies.may_have(f"{path}/{name}"):
                    skeleton.write(f"{path}/{name}", b"")
                    self._guessed.add(f"{path}/{name}")

    def read(self, prompt: str) -> str:
        """Returns what the model must be told besides."""
        context, told = self._context, []
        for path in mentions_in(prompt, self.cwd):
            if not os.path.isfile(path) or within(path, self._copies.config):
                continue
            attached = context.skeleton.read(path, _MOST_BYTES)
            context.attribution.activate(context.attribution.holding(path))
            try:
                data = self._copies.fetch(context.attribution.gate(MAIN), path, "read")
            except FumehoodError as error:
                told.append(f"The user mentioned {path}, which cannot be read. {error}")
                continue
            if data is not None and data != attached:
                is_short = len(data) < _MOST_TOLD // 4 and b"\0" not in data
                more = f"It holds:\n{data.decode(errors='replace')}" if is_short else "Read it."
                told.append(f"The user mentioned {path}. {more}")
        guessed, self._guessed = self._guessed, set()
        for path in guessed:
            if not self._copies.of(path):
                self._copies.forget(path)
        return "\n\n".join(told)[:_MOST_TOLD]

    def suggest(self, invocation: Invocation) -> int:
        """The program's `fileSuggestion` command."""
        query = str(json.loads(invocation.read(1 << 16)).get("query", ""))[:200].removeprefix("./")
        found = with_reader(self._context.gate, "list files", lambda r: _matching(r, query))
        self._suggested |= dict.fromkeys(os.path.normpath(f"{self._root}/{p}") for p in found)
        self._suggested = dict.fromkeys(list(self._suggested)[-_MOST_FILES:])
        invocation.write(os.fsencode("".join(f"{path}\n" for path in found)))
        return 0


def _matching(reader: ViewReader, query: str) -> list[str]:
    """Best are paths that start so, then names that do, then those that hold its letters."""
    query = query.lower()
    letters = re.compile("".join(f"[^{re.escape(c)}]*+{re.escape(c)}" for c in query))
    try:
        folders = reader.view().trees[""].folders
    except NeedsSandboxError:
        return []
    paths = (
        f"{folder}/{name}".lstrip("/") + ("/" if kind == "d" else "")
        for folder, listing in folders.items()
        if not _GENERATED.search(folder)
        for name, kind in listing.kinds.items()
        if kind in "fdl" and name != ".git" and name.isprintable()
    )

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
