"""Filtering the escape sequences in a command's output before it reaches the terminal.

Guarantees: what passes can colour text and redraw its own line, and on the alternate screen it
can draw anywhere. It cannot make the terminal reply, conceal or rewrite what is already there,
set a title, the clipboard or a link, or leave any mode on after `close`.
"""

import codecs
import re

from fumehood.lazy_regex import lazy_regex

MAX_SEQUENCE = 4096
TOKEN = lazy_regex(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # A control sequence,
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # a string,
    r"|(?P<open>\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z)"  # the start of one,
    r"|\x1b[ -/]*[0-~]"  # a short escape,
    r"|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"  # or a control but backspace, tab and line ends.
)
_ON_THE_LINE = lazy_regex(r"\x1b\[(?:[0-9]{0,4}[CDGK]|\?25[hl])")
_COLOUR = lazy_regex(r"\x1b\[([0-9;:]{0,100})m")
_FULL_SCREEN = lazy_regex(
    r"\x1b(?:\[[0-9;]{0,12}[@ABEFHLMPSTXZ`dfr]|\[[012]?J|\[\?[17][hl]|[DEM=>])"
)
_ALTERNATE = lazy_regex(r"\x1b\[\?(?:1049|1047|47)([hl])")
_ENTER = "\x1b[?1049h"
_LEAVE = "\x1b[r\x1b[?1l\x1b>\x1b[?7h\x1b[?1049l"


class EscapeFilter:
    """An incremental filter that passes only allowlisted escape sequences."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""
        self._alternate = self._styled = self._mid_line = False

    def feed(self, data: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        passed = TOKEN.sub(self._filter, text)
        if last := TOKEN.sub("", passed[-200:]):
            self._mid_line = not last.endswith("\n")
        return passed.encode()

    def close(self) -> bytes:
        """The bytes that reset the terminal's modes and move to the start of a line."""
        ending = _LEAVE if self._alternate else ""
        ending += "\x1b[0m\x1b[?25h" if self._styled else ""
        ending += "\r\n" if self._mid_line else ""
        self._alternate = self._styled = self._mid_line = False
        return ending.encode()

    def _filter(self, found: re.Match[str]) -> str:
        token = found[0]
        if found["open"]:
            self._unfinished = token if len(token) < MAX_SEQUENCE else ""
            return ""
        if switch := _ALTERNATE.fullmatch(token):
            was, self._alternate = self._alternate, switch[1] == "h"
            return "" if was == self._alternate else _ENTER if self._alternate else _LEAVE
        colour = _COLOUR.fullmatch(token)
        if (colour and not _conceals(colour[1])) or _ON_THE_LINE.fullmatch(token):
            self._styled = True
            return token
        return token if self._alternate and _FULL_SCREEN.fullmatch(token) else ""


def _conceals(parameters: str) -> bool:
    parts = iter(parameters.split(";"))
    for part in parts:
        code = int(part.partition(":")[0] or 0)
        if code == 8:
            return True
        if code in (38, 48, 58) and ":" not in part:  # A colour, whose numbers follow.
            count = {5: 1, 2: 3}.get(int(next(parts, "").partition(":")[0] or 0), 0)
            for _ in range(count):
                next(parts, "")
    return False
