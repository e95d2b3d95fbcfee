"""Asking for the encrypted store's password, and keeping it from a command that imitates that.

Guarantees: the real prompt shows a phrase that no sandbox can read, and while it waits no key is
relayed. Besides, a line that answers a command's password prompt, or that comes whole, is checked
against the store before the command gets any of it.
"""

import os
import re
import select
import signal
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from fumehood.approvals import visible
from fumehood.credentials.password import is_password, prompt_phrase
from fumehood.sandbox import Streams

from .output import say

WITHHELD = "that is your store's password, and fumehood had not asked for it. It was not passed on."
_IMITATED = "that prompt was the command's, not fumehood's. What you typed was not passed on."
_KEPT_BYTES, _LONGEST_PASSWORD = 4096, 1024
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*)|[\0-\t\x0b-\x1f]")
_ENTER, _ERASE, _KILL, _SIGNALS = b"\r\n", b"\x7f\b", b"\x15", b"\x03\x04\x1a\x1c"


def ask_password(folder: Path, is_new: bool) -> str:
    """Empty if the person gives none."""
    if is_new:
        say("fumehood: no system keyring can be used. Choose a password for an encrypted store.")
    phrase, is_first = prompt_phrase(folder)
    phrase = click.style(visible(phrase), bold=True)
    if is_new or is_first:
        say(f"fumehood: type the password only at a prompt that starts with [{phrase}].")
    text = f"[{phrase}] Password for fumehood's encrypted store"
    try:
        return str(click.prompt(text, hide_input=True, confirmation_prompt=is_new, err=True))
    except click.Abort:
        return ""


@contextmanager
def guarded(streams: Streams, folder: Path) -> Iterator[Streams]:
    """The same streams, but a command that was about to get the password is ended."""
    caught: list[str] = []

    def end(why: str) -> None:
        caught.append(why)
        if streams.signals:
            streams.signals.send(signal.SIGTERM)

    def watched(sink: Callable[[bytes], object]) -> Callable[[bytes], object]:
        def write(data: bytes) -> object:
            guard.shown(data)
            return sink(data)

        return write

    guard = _Guard(folder, end)
    stdout, stderr = watched(streams.stdout), watched(streams.stderr)
    yield replace(streams, stdout=stdout, stderr=stderr, typed=guard.typed)
    for why in caught:
        say(f"fumehood: {why}")


class _Guard:
    """Stands between the keyboard and one command. `caught` is told what was withheld."""

    def __init__(self, folder: Path, caught: Callable[[str], None]) -> None:
        self._folder, self._caught = folder, caught
        self._shown = b""  # Since the last key, so that an echo is not taken for a prompt.
        self._line: bytearray | None = None
        self._is_imitation = self._has_caught = False

    def shown(self, data: bytes) -> None:
        self._shown = (self._shown + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def typed(self, data: bytes, is_hidden: bool) -> bytes:
        """What to pass on. With `is_hidden`, the command reads a line without echo."""
        prompt, self._shown = _last_line(self._shown), b""
        if self._has_caught:
            return bytes(key for key in data if key in _SIGNALS)
        self._is_imitation |= _mentions(prompt, "encrypted store") and _asks_password(prompt)
        if self._line is None:
            if data[0] < 0x20 or not (is_hidden or _asks_password(prompt) or self._is_line(data)):
                self._is_imitation &= data[0] not in _SIGNALS
                return data
            self._line = bytearray()
        return self._edit(self._line, data)

    def _is_line(self, data: bytes) -> bool:
        """As a paste or a terminal in canonical mode gives it; but not one of many pasted lines."""
        is_one = re.fullmatch(rb"[^\r\n]{1,%d}[\r\n]" % _LONGEST_PASSWORD, data)
        return bool(is_one) and not select.select([0], [], [], 0)[0]

    def _edit(self, line: bytearray, data: bytes) -> bytes:
        for at, key in enumerate(data):
            if key in _SIGNALS:  # A part of a password could not be told.
                self._line, self._is_imitation = None, False
                return data[at:]
            if key in _ENTER:
                self._line = None
                return b"" if self._withholds(line) else bytes(line) + data[at:]
            if key in _ERASE:
                line[:] = os.fsencode(os.fsdecode(bytes(line))[:-1])
            elif key in _KILL:
                line.clear()
            else:
                line.append(key)
        return b""

    def _withholds(self, line: bytearray) -> bool:
        if self._is_imitation or is_password(self._folder, os.fsdecode(bytes(line))):
            self._has_caught = True
            self._caught(_IMITATED if self._is_imitation else WITHHELD)
        return self._has_caught


def _last_line(output: bytes) -> str:
    text = unicodedata.normalize("NFKC", _ESCAPES.sub("", output.decode(errors="ignore")))
    line = text.rstrip().rpartition("\n")[2]
    return "".join(c for c in line if unicodedata.category(c) not in ("Cf", "Mn")).lower()


def _asks_password(line: str) -> bool:
    words = ("password", "passphrase")
    is_prompt = line.endswith((":", ">", "\u203a", "\xbb", "store", *words))
    return is_prompt and any(_mentions(line, word) for word in words)


def _mentions(line: str, words: str) -> bool:
    """Also with letters of another script, which may look the same."""
    pattern = "".join(rf"(?:{letter}|[^\0-\x7f])" for letter in words)
    return any(re.search("[a-z]", found) for found in re.findall(pattern, line))
