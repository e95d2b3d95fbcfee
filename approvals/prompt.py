"""Asking at the terminal.

Guarantees: only a key that is pressed after the question has appeared answers it. Whatever was
typed before is thrown away, and so is whatever arrives in a burst or with an escape code, as a
paste or the terminal's reply to a query does.
"""

import contextlib
import itertools
import os
import select
import sys
import termios
import time
from collections.abc import Callable, Iterator

from rich.text import Text

from .question import Answer, Question
from .render import Line, QuestionRenderer

# Ends any unfinished sequence; resets colours, character set, scroll region and wrapping; shows
# the cursor; and clears what lies below it. Output that was piped past us may have changed these.
_RESET = "\x18\x1b\\\x1b[0m\x0f\x1b(B\x1b7\x1b[r\x1b8\x1b[?7h\x1b[?25h\x1b[J"
_SETTLE_SECONDS = 0.15
_QUIET_SECONDS = 0.03
_POLL_SECONDS = 0.1
_FIRST_PAGE, _PAGE = 30, 200
_CTRL_D = "\x04"


class Prompt:
    """Shows a question, and reads a single key as its answer."""

    def __init__(self, terminal: int) -> None:
        """Reads keys from `terminal`, and writes to standard error."""
        self._fd, self._renderer = terminal, QuestionRenderer(sys.stderr)

    def ask(
        self, question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
    ) -> Answer | None:
        """None if the person leaves it for later, or it is answered elsewhere."""
        renderer, rows = self._renderer, self._renderer.rows(lines)
        page = list(itertools.islice(rows, _FIRST_PAGE + 1))
        with self._single_keys():
            time.sleep(_SETTLE_SECONDS)
            termios.tcflush(self._fd, termios.TCIFLUSH)
            sys.stderr.write("\n" if os.environ.get("TERM") == "dumb" else _RESET + "\n")
            renderer.write(renderer.heading(question))
            length = _FIRST_PAGE
            while True:
                renderer.write(page[:length])
                if rest := page[length:]:
                    renderer.write([Text("There is more to see.", "yellow")])
                renderer.write(renderer.summary(question))
                choices = _choices(always=bool(question.offers), more=bool(rest))
                renderer.write([_menu(choices)], end="")
                key = self._key("".join(choices), is_waiting)
                print(key or "answered elsewhere", file=sys.stderr)
                if key != "m":
                    break
                page, length = rest + list(itertools.islice(rows, _PAGE)), _PAGE
        if key == "n":
            return Answer(allow=False, why=self._reason(is_waiting))
        return Answer(allow=True, always=key == "a") if key in ("y", "a") else None

    @contextlib.contextmanager
    def _single_keys(self) -> Iterator[None]:
        saved, changed = termios.tcgetattr(self._fd), termios.tcgetattr(self._fd)
        changed[3] &= ~(termios.ICANON | termios.ECHO)
        changed[6][termios.VMIN], changed[6][termios.VTIME] = 1, 0
        termios.tcsetattr(self._fd, termios.TCSANOW, changed)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):  # The terminal may have been hung up.
                termios.tcsetattr(self._fd, termios.TCSANOW, saved)

    def _key(self, keys: str, is_waiting: Callable[[], bool]) -> str | None:
        while is_waiting():
            if not select.select([self._fd], [], [], _POLL_SECONDS)[0]:
                continue
            burst = chunk = self._read()
            while chunk and select.select([self._fd], [], [], _QUIET_SECONDS)[0]:
                chunk = self._read()
                burst = burst[:8] + chunk
            key = burst.decode("latin-1").rstrip("\r\n").lower()
            if not chunk or key == _CTRL_D:
                return "l"
            if len(key) == 1 and key in keys:
                return key
        return None

    def _read(self) -> bytes:
        try:
            return os.read(self._fd, 4096)
        except OSError:
            return b""

    def _reason(self, is_waiting: Callable[[], bool]) -> str:
        print("Why not? (Enter for no reason) ", end="", file=sys.stderr, flush=True)
        try:
            while not select.select([self._fd], [], [], _POLL_SECONDS)[0]:
                if not is_waiting():
                    return ""
            return self._read().decode(errors="replace").strip()
        except KeyboardInterrupt:  # It is still denied.
            return ""


def _choices(*, always: bool, more: bool) -> dict[str, str]:
    meanings = {"y": "allow", "a": "always", "n": "deny", "m": "see more", "l": "later"}
    offered = {"a": always, "m": more}
    return {key: meaning for key, meaning in meanings.items() if offered.get(key, True)}


def _menu(choices: dict[str, str]) -> Text:
    row = Text()
    for key, meaning in choices.items():
        row.append(f"[{key}]", "bold cyan").append(f" {meaning}  ")
    return row.append("? ", "bold")
