"""A diff as rows of the screen. Only the files that are looked at or searched are read."""

import bisect
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..diff import Diff, FileStat, Line
from ..text import pieces, visible

_FILES_AT_ONCE, _BYTES_AT_ONCE = 200, 1 << 20
_MOST_CACHED_LINES = 500_000
_SEARCH_SECONDS = 3  # No key is read meanwhile.
NOTES = -1
"""Stands in the place of a file for the lines before the first one."""


class Place(NamedTuple):
    """One row of the screen."""

    file: int
    line: int = 0
    piece: int = 0


class Document:
    """Moves through a diff's rows. The first line of each row of the diffstat is its heading."""

    def __init__(self, diff: Diff) -> None:
        self._diff, self._outline, self.width = diff, diff.outline, 80
        self._notes, self._lines, self._cached = diff.notes(), dict[int, list[Line]](), 0
        self._stats = dict[int, FileStat]()
        self._wrapped: tuple[tuple[int, int, int], list[str]] = ((NOTES, -1, 0), [])
        self.start = Place(NOTES if self._notes or not self._outline.rows else 0)

    def row_of(self, file: int) -> int:
        return max(bisect.bisect_right(self._outline.starts, file) - 1, 0)

    def stat(self, row: int) -> FileStat:
        if row not in self._stats:
            starts, files = self._outline.starts, self._near(self._outline.starts[row])
            numbers = range(row, bisect.bisect_left(starts, files.stop))
            self._stats |= zip(numbers, self._diff.stat(numbers), strict=True)
        return self._stats[row]

    def _near(self, file: int) -> range:
        """It and some that follow: one run of git compares them all."""
        end, size, sizes = file + 1, self._outline.sizes[file], self._outline.sizes
        while end < min(len(sizes), file + _FILES_AT_ONCE):
            if (size := size + sizes[end]) > _BYTES_AT_ONCE:
                break
            end += 1
        return range(file, end)

    def lines(self, file: int) -> list[Line]:
        if file == NOTES:
            return self._notes
        if file not in self._lines:
            if self._cached > _MOST_CACHED_LINES:
                self._lines, self._cached = {}, 0
            numbers = self._near(file)
            for number, lines in zip(numbers, self._diff.files(numbers), strict=True):
                is_first = self._outline.starts[self.row_of(number)] == number
                self._lines[number] = [("heading", ""), *lines] if is_first else lines
                self._cached += len(lines)
        return self._lines[file]

    def pieces(self, file: int, line: int) -> list[str]:
        if self._wrapped[0] != (key := (file, line, self.width)):
            self._wrapped = key, pieces(self.lines(file)[line][1], self.width)
        return self._wrapped[1]

    def _lines_from(self, place: Place, step: int) -> Iterator[tuple[int, int, str]]:
        """Forwards or backwards, starting with the place's own line."""
        end = len(self._outline.paths) if step > 0 else NOTES - 1
        for file in range(place.file, end, step):
            if step < 0 and file > 0 and file not in self._lines:
                self.lines(max(file - _FILES_AT_ONCE + 1, 0))
            lines = self.lines(file)
            first = place.line if file == place.file else 0 if step > 0 else len(lines) - 1
            for line in range(min(first, len(lines) - 1), len(lines) if step > 0 else -1, step):
                if line >= 0:
                    yield file, line, lines[line][1]

    def walk(self, place: Place, step: int = 1) -> Iterator[Place]:
        """The rows from this one on, forwards or backwards."""
        for file, line, _ in self._lines_from(place, step):
            numbers = range(len(self.pieces(file, line)))
            if (file, line) == place[:2]:
                first = min(place.piece, len(numbers) - 1)
                numbers = numbers[first:] if step > 0 else numbers[: first + 1]
            yield from (Place(file, line, piece) for piece in numbers[::step])

    def moved(self, place: Place, rows: int) -> Place:
        return [place, *islice(self.walk(place, 1 if rows >= 0 else -1), abs(rows) + 1)][-1]

    @property
    def end(self) -> Place:
        file = len(self._outline.paths) - 1
        return next(self.walk(Place(file, len(self.lines(file))), -1), self.start)

    def find(self, text: str, place: Place, step: int, *, skip: bool) -> tuple[Place | None, bool]:
        """The next line that shows the text, and True; or how far it came in its time, and False.

        With `skip`, the place's own line does not count.
        """
        deadline = time.monotonic() + _SEARCH_SECONDS
        for file, line, raw in self._lines_from(place, step):
            if skip and (file, line) == place[:2]:
                continue
            if (at := index_of(text, raw)) >= 0:
                return Place(file, line, at // self.width), True
            if line == 0 and time.monotonic() > deadline:
                return Place(file), False
        return None, False


def index_of(text: str, raw: str) -> int:
    """Where the line shows the text. Case counts only if the text has a capital."""
    shown = raw if raw.isascii() and raw.isprintable() else visible(raw.expandtabs(4))
    return (shown.lower() if text == text.lower() else shown).find(text)
