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
from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from .diff import Diff, Line, Risk
from .pager.view import View
from .question import Answer, Question
from .render import QuestionRenderer, Row
from .text import shortened

# Ends any unfinished sequence; resets colours, character set, scroll region and wrapping; shows
# the cursor; and clears what lies below it. Output that was piped past us may have changed these.
_RESET = "\x18\x1b\\\x1b[0m\x0f\x1b(B\x1b7\x1b[r\x1b8\x1b[?7h\x1b[?25h\x1b[J"
_SETTLE_SECONDS = 0.15
_QUIET_SECONDS = 0.03
_POLL_SECONDS = 0.1
_FIRST_PAGE, _PAGE = 30, 200
_DELETED_FILES, _DELETED_LINES = 2, 8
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
        renderer, diff, view = self._renderer, Diff.of(lines), None
        opening = [*renderer.heading(question), *renderer.overview(question, diff)]
        summary = list(renderer.summary(question, diff))
        page, rows = self._first_page(diff, renderer.height - len(opening) - len(summary) - 3)
        is_dumb = os.environ.get("TERM") == "dumb"
        with self._single_keys():
            self._discard_keys()
            sys.stderr.write("\n" if is_dumb else _RESET + "\n")
            shown = [*opening, *page]
            while True:
                if (ahead := list(itertools.islice(rows, 1))) and shown:
                    shown.append(Row("There is more to see.", "yellow"))
                taken, left = (view.taken, view.left_out) if view else (frozenset[str](),) * 2
                renderer.write([*shown, *summary, *renderer.rows(_left_out(diff, left))])
                choices = {
                    "y": "allow" if not left else taken and f"allow the {len(taken):,} picked",
                    "a": question.offers and not left and "always",
                    "n": "deny",
                    "v": not is_dumb and (diff.outline.rows or ahead) and _viewing(diff),
                    "m": ahead and "see more",
                    "l": "later",
                }
                key = self._choose({k: str(v) for k, v in choices.items() if v}, is_waiting)
                shown, rows = [], itertools.chain(ahead, rows)
                if key == "m":
                    shown = list(itertools.islice(rows, _PAGE))
                elif key == "v":
                    self._page(view := view or View(diff), question, is_waiting)
                    summary = list(renderer.summary(_without(question, view.left_out), diff))
                else:
                    break
        if key == "n":
            return Answer(allow=False, why=self._reason(is_waiting))
        if key == "y" and left:
            return Answer(allow=True, only=sorted(taken), without=sorted(left))
        return Answer(allow=True, always=key == "a") if key in ("y", "a") else None

    def _first_page(self, diff: Diff, room: int) -> tuple[list[Row], Iterator[Row]]:
        """A short diff is shown whole. A long one must not push the diffstat off the screen."""
        first, later = map(self._renderer.rows, _in_prompt(diff))
        page = list(itertools.islice(first, _FIRST_PAGE + 1))
        is_short = len(page) <= _FIRST_PAGE
        length = min(max(room, 0), _FIRST_PAGE) if diff.outline.rows else _FIRST_PAGE
        length = len(page) if is_short else max(length, min(len(diff.outline.notes), _FIRST_PAGE))
        return page[:length], itertools.chain(page[length:], first, later)

    def _choose(self, choices: dict[str, str], is_waiting: Callable[[], bool]) -> str | None:
        styled = self._renderer.styled
        menu = (f"{styled(f'[{key}]', 'bold cyan')} {text}  " for key, text in choices.items())
        print(*menu, styled("? ", "bold"), sep="", end="", file=sys.stderr, flush=True)
        key = self._key("".join(choices), is_waiting)
        print(key or "answered elsewhere", file=sys.stderr)
        return key

    def _page(self, view: View, question: Question, is_waiting: Callable[[], bool]) -> None:
        from .pager.screen import Pager

        with contextlib.suppress(EOFError):  # The terminal was hung up, as the prompt will find.
            Pager(view, f"question {question.id}", is_waiting).run(self._fd)
        self._discard_keys()

    def _discard_keys(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        with contextlib.suppress(termios.error):
            termios.tcflush(self._fd, termios.TCIFLUSH)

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


def _without(question: Question, paths: Set[str]) -> Question:
    """What a yes would now cover."""
    items = tuple(item for item in question.items if item.target not in paths)
    return replace(question, items=items, offers=()) if paths else question


def _viewing(diff: Diff) -> str:
    return "view, pick" if diff.ties and len(diff.outline.paths) > 1 else "view"


def _in_prompt(diff: Diff) -> tuple[Iterator[Line], Iterator[Line]]:
    """What may be on the first page, and what waits for a key: deleted and generated text."""
    outline = diff.outline
    rows, starts = outline.rows, outline.starts
    gone = [
        start
        for row, start in zip(rows, starts, strict=False)
        if row.risk is Risk.DELETION and row.deleted and not row.is_whole_folder
    ]
    waiting = set(gone[_DELETED_FILES:])
    for number, row in enumerate(rows):
        if row.kind == "generated":
            waiting.update(range(starts[number], starts[number + 1]))

    def first() -> Iterator[Line]:
        yield from diff.notes()
        numbers = [number for number in range(len(outline.paths)) if number not in waiting]
        for number, lines in zip(numbers, diff.files(numbers), strict=True):
            if number in gone[:_DELETED_FILES] and len(lines) > _DELETED_LINES + 1:
                waiting.add(number)
                yield from lines[:_DELETED_LINES]
                yield "note", f"\\ {len(lines) - _DELETED_LINES:,} more lines of it come last"
            else:
                yield from lines

    def later() -> Iterator[Line]:
        for lines in diff.files(sorted(waiting)):
            yield from lines

    return first(), later()


def _left_out(diff: Diff, paths: Set[str]) -> Iterator[Line]:
    if paths:
        outline = diff.outline
        rows = zip(outline.rows, outline.starts, strict=False)
        names = [shortened(row.id, 60) for row, start in rows if outline.paths[start] in paths]
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        yield "note", f"Left out, and kept for `fumehood recover`: {', '.join(names[:3])}{more}"
