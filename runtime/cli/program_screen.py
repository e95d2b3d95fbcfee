"""A wrapped program's use of the terminal, and questions that are put over it.

Guarantees: the program can draw and set input modes, but cannot reach the clipboard, or have the
terminal send back text; no mode of its is on during a question or after it has ended; and it
neither draws nor gets a key while a question is open.
"""

import codecs
import contextlib
import re
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from fumehood.sandbox import SandboxError, Screen, Streams
from fumehood.sandbox.process.suspension import Suspension

from .escape_filter import MAX_SEQUENCE, TOKEN
from .shell_job import TerminalJob, handling
from .terminal import relayed_streams, write_all

P = ParamSpec("P")
T = TypeVar("T")
_PASSED = re.compile(
    r"\x07|\x1b[78DEM]|\x1b\(B"
    r"|\x1b\[[0-9;:]{0,100}[@A-HJ-MPSTXZ`a-bd-fmrsu]|\x1b\[[0-6]? q"  # Drawing.
    r"|\x1b\[(?:>?0?c|[56]n|\?6n|\?u|\?\d{1,4}\$p|1[468]t)"  # Queries.
    r"|\x1b\](?:1[01];\?(?=[\x07\x1b])|[02];|9;4;"  # The colours, the title, progress, links.
    r"|8;[\w=:-]*;(?:https?://|(?=[\x07\x1b])))[^\0-\x1f\x7f-\x9f]*(?:\x07|\x1b\\)"
)
_MODE = re.compile(r"\x1b\[\?([0-9;]{1,60})([hl])")
_KEYBOARD = re.compile(r"\x1b\[(?:>(?P<push>\d{0,2})u|<(?P<pop>\d?)u|>4(?:;(?P<other>\d))?m)")
_ALTERNATE, _SYNCHRONIZED = "1049", "2026"
# With the state in which a terminal has each.
_MODES = dict.fromkeys(
    ["1", "1000", "1002", "1003", "1004", "1006", "1007", "1015", "1049", "2004", "2026", "2031"],
    "l",
)
_MODES |= {"7": "h", "25": "h"}
_MAX_PUSHED = 8


class ModeFilter:
    """Passes what a full-screen program needs, and keeps track of the modes that it sets."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished, self._has_drawn, self._is_off = "", False, False
        self._modes: dict[str, str] = {}
        self._pushed: dict[bool, list[str]] = {False: [], True: []}  # Each screen has its stack.
        self._other_keys = ""

    @property
    def is_interactive(self) -> bool:
        return bool(self._modes)

    @property
    def is_alternate(self) -> bool:
        return _ALTERNATE in self._modes

    def feed(self, data: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        return (self.reopen() + TOKEN.sub(self._filter, text)).encode()

    def _filter(self, found: re.Match[str]) -> str:
        token = found[0]
        if found["open"]:
            self._unfinished = token if len(token) < MAX_SEQUENCE else ""
        elif mode := _MODE.fullmatch(token):
            return "".join(self._set(number, mode[2]) for number in mode[1].split(";"))
        elif keyboard := _KEYBOARD.fullmatch(token):
            return self._set_keyboard(keyboard)
        elif _PASSED.fullmatch(token):
            self._has_drawn = True
            return token
        return ""

    def _set(self, number: str, state: str) -> str:
        if number not in _MODES:
            return ""
        self._modes.pop(number, None)
        if state != _MODES[number]:
            self._modes[number] = state
        return f"\x1b[?{number}{state}"

    def _set_keyboard(self, found: re.Match[str]) -> str:
        pushed = self._pushed[self.is_alternate]
        if found["pop"] is not None:
            count = min(int(found["pop"] or 1), len(pushed))
            del pushed[len(pushed) - count :]
            return "\x1b[<u" * count
        if found["push"] is None:
            self._other_keys = found[0] if found["other"] not in (None, "0") else ""
        elif len(pushed) < _MAX_PUSHED:
            pushed.append(found[0])
        else:
            return ""
        return found[0]

    def close(self) -> bytes:
        """What switches its modes off, until `reopen` or more output."""
        if self._is_off or not (self._modes or self._has_drawn or self._pushed[False]):
            return b""
        self._is_off = True
        off = "\x1b[<u" * len(self._pushed[True]) if self.is_alternate else ""
        off += "".join(f"\x1b[?{number}{_MODES[number]}" for number in self._modes)
        off += "\x1b[<u" * len(self._pushed[False]) + ("\x1b[>4m" if self._other_keys else "")
        return f"{off}\x1b[0m\x1b7\x1b[r\x1b8".encode()

    def reopen(self) -> str:
        if not self._is_off:
            return ""
        self._is_off = False
        modes = (f"\x1b[?{n}{state}" for n, state in self._modes.items() if n != _SYNCHRONIZED)
        inner = self._pushed[True] if self.is_alternate else ()
        return "".join((*self._pushed[False], self._other_keys, *modes, *inner))


class _Job(TerminalJob):
    """The program has every key from the start. Its calls stop when it does."""

    @contextlib.contextmanager
    def controlled(self) -> Iterator[None]:
        self._suspension = Suspension(lambda: self._signals.send(signal.SIGTSTP))
        ignored = dict.fromkeys((signal.SIGTTIN, signal.SIGTTOU), signal.SIG_IGN)
        with handling({signal.SIGTSTP: self._suspension, **ignored}):
            yield

    def suspend(self, number: int, *, whole_group: bool) -> None:
        self.release_terminal()
        self._suspension.stop_with_later_ones()


class ProgramScreen:
    """For one run."""

    def __init__(self) -> None:
        self._filter, self._screen = ModeFilter(), list[Screen]()
        self._main = threading.current_thread()

    @property
    def has_begun(self) -> bool:
        return bool(self._screen)

    @contextlib.contextmanager
    def streams(self) -> Iterator[Streams]:
        with relayed_streams(self._filter, _Job) as streams:
            yield replace(streams, takes_keys=streams.pty)

    def begin(self, screen: Screen) -> None:
        self._screen.append(screen)

    def over(self, ask: Callable[P, T] | None, unanswered: T) -> Callable[P, T] | None:
        """The same prompt, for any thread."""

        def over(*arguments: P.args, **more: P.kwargs) -> T:
            assert ask
            if not self._screen:
                return ask(*arguments, **more)

            def work() -> T:
                with contextlib.suppress(KeyboardInterrupt), self._covered():
                    return ask(*arguments, **more)
                return unanswered

            if threading.current_thread() is self._main:
                return work()
            with contextlib.suppress(SandboxError):  # The program has ended.
                answer: Any = self._screen[0].in_foreground(work)
                return answer  # type: ignore[no-any-return]
            return unanswered

        return ask and over

    @contextlib.contextmanager
    def _covered(self) -> Iterator[None]:
        """The relay has switched the program's modes off."""
        if not self._filter.is_interactive:
            yield
            return
        write_all(2, b"\x1b[?1049h\x1b[2J\x1b[H")
        try:
            yield
        finally:
            write_all(2, b"\x1b[?1049l" + self._filter.reopen().encode())
            self._screen[0].repaint()
