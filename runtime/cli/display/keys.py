"""The keys that are pressed while a task runs: Esc stops it, and text is kept for later."""

import codecs
import contextlib
import os
import re
import select
import termios
from collections.abc import Callable
from typing import Any

from ..shell_job import is_foreground_tty

_SEQUENCE_SECONDS = 0.05  # An Esc that nothing follows for so long is the key itself.
_MAX_CHARACTERS = 4_000_000
_KEY = re.compile(r"(?s)\x1b(?:\[[0-?]*[ -/]*[@-~]|O.|[^\x1b])|.")


class Keys:
    """Reads standard input, which must be a terminal. One thread at a time may use it."""

    def __init__(self, on_escape: Callable[[], object]) -> None:
        self.typed = ""
        """A message that is not finished."""
        self.queued: list[str] = []
        """Those that were ended with Enter."""
        self._on_escape = on_escape
        self._saved: list[Any] | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def poll(self) -> None:
        """Take the terminal, again after a Ctrl-Z or a question, and read what it has."""
        with contextlib.suppress(OSError, termios.error):  # It may have been hung up.
            if not is_foreground_tty(0):
                return
            mode = termios.tcgetattr(0)
            if mode[3] & termios.ICANON:
                self._saved = termios.tcgetattr(0)
                mode[3] &= ~(termios.ICANON | termios.ECHO)
                mode[6][termios.VMIN] = mode[6][termios.VTIME] = 0
                termios.tcsetattr(0, termios.TCSANOW, mode)
            data = b""
            while len(data) < _MAX_CHARACTERS and _has_input(data) and (more := os.read(0, 4096)):
                data += more
            self._take(self._decoder.decode(data))

    def release(self) -> None:
        saved, self._saved = self._saved, None
        with contextlib.suppress(OSError, termios.error):
            if saved and is_foreground_tty(0):
                termios.tcsetattr(0, termios.TCSANOW, saved)

    def hold_back(self) -> None:
        """Leave the queued messages for the user to send."""
        self.typed, self.queued = "\n".join(filter(None, (*self.queued, self.typed))), []

    def _take(self, burst: str) -> None:
        """A line break that more text follows at once is part of a paste."""
        keys, typed = _KEY.findall(burst), list(self.typed)
        for key in keys:
            if key == "\x1b":
                self._on_escape()
            elif key in ("\x7f", "\b"):
                del typed[-1:]
            elif key == "\x15":  # Ctrl-U
                typed.clear()
            elif key == "\x17":  # Ctrl-W
                typed = list("".join("".join(typed).rstrip().rpartition(" ")[:2]))
            elif key in ("\n", "\r", "\x1b\n", "\x1b\r"):
                typed.append("\n")
            elif key == "\t" or key.isprintable():
                typed.append(key)
        self.typed = "".join(typed[:_MAX_CHARACTERS])
        if keys and keys[-1] in "\r\n":
            message, self.typed = self.typed.strip(), ""
            self.queued += [message] if message else []


def _has_input(so_far: bytes) -> bool:
    return bool(select.select([0], [], [], _SEQUENCE_SECONDS if so_far[-1:] == b"\x1b" else 0)[0])
