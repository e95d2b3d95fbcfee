"""Telling the person's prompts from those that a program makes, as when a background task ends."""

import contextlib
import re
import time
from collections import deque

from fumehood.runtime.errors import FumehoodError

from ..outer.http import MAX_BODY, parsed_object

_SECONDS, _MOST_WAITING, _COMPARED = 10, 1000, 2000
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|O.)")


class Prompts:
    """A prompt may wait for a long turn to end, so it is known by its text."""

    def __init__(self) -> None:
        self._waiting = deque[str](maxlen=_MOST_WAITING)
        self._piped, self._typed_until = bytearray(), 0.0

    def typed(self, line: bytes) -> None:
        """Keys up to Enter. After completion or editing only the time tells, not the text."""
        self._typed_until, keys = time.monotonic() + _SECONDS, list[str]()
        for key in _SEQUENCE.sub("", line.decode(errors="replace")):
            if key == "\x7f":
                del keys[-1:]
            else:
                keys.append(key)
        self._expect("".join(keys))

    def piped(self, data: bytes) -> None:
        """A part of Claude Code's `stream-json`, which has other messages too."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._piped = bytes(self._piped + end), bytearray()
            with contextlib.suppress(FumehoodError, KeyError, TypeError):
                if (given := parsed_object(line))["type"] == "user":
                    content = given["message"]["content"]
                    for block in [{"text": content}] if isinstance(content, str) else content:
                        self._expect(str(block["text"]) if "text" in block else "")
        self._piped += rest if len(self._piped) < MAX_BODY else b""

    def _expect(self, text: str) -> None:
        if words := " ".join(text.split()):
            self._waiting.append(f"{words} "[:_COMPARED])

    def is_persons(self, prompt: str, *, takes: bool) -> bool:
        """Each counts once. Those that have waited together may come as one."""
        text = rest = " ".join(prompt.split()) + " "
        is_timely = time.monotonic() < self._typed_until and not text.startswith("<task-")
        for one in list(self._waiting):
            if rest.startswith(one):
                rest = rest[len(one) :]
                if takes:
                    self._waiting.remove(one)
        if takes:
            self._typed_until = 0
        return is_timely or rest != text
