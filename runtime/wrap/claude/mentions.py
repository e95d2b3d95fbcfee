"""`@file` in a prompt. The program attaches such a file before any hook is called.

So each file that the person may be naming gets a copy beforehand. When the prompt is known, those
that it does name are read through the gate, and the model is told of any that had no fresh copy.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.tools.files.access import shown_names, shown_text, with_reader
from fumehood.runtime.tools.files.mentions import (
    MOST_MENTIONS,
    best_matches,
    mentions_in,
    shown_paths,
)
from fumehood.sandbox import within
from fumehood.sandbox.view.reader import ViewReader

from ..calls.attribution import MAIN
from ..outer.channels import Invocation
from ..program import Context
from .copies import Copies

SUGGEST = "fumehood-suggest"
_MOST_LISTED, _MOST_BYTES, _MOST_TOLD = 1000, 32 << 20, 8000


class Mentions:
    """For the main agent's prompts. `is_denied` tells of a path whether a deny rule covers it."""

    def __init__(self, context: Context, copies: Copies, is_denied: Callable[[str], bool]) -> None:
        self._is_denied = is_denied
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
        for path in (p for p in paths if self._copies.may_have(p) and not self._is_denied(p)):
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
            if self._is_denied(path):
                told.append(f"The user mentioned {path}, which Claude Code's settings deny.")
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
        query = str(json.loads(invocation.read(1 << 16)).get("query", ""))
        found = best_matches(with_reader(self._context.gate, "list files", shown_paths), query)
        self._suggested |= dict.fromkeys(os.path.normpath(f"{self._root}/{p}") for p in found)
        self._suggested = dict.fromkeys(list(self._suggested)[-MOST_MENTIONS:])
        invocation.write(os.fsencode("".join(f"{path}\n" for path in found)))
        return 0
