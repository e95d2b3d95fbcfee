"""What the pager shows, and what each of its commands does. It knows no terminal."""

import itertools
import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from ..diff import Diff
from ..diffstat import line_of
from ..render import BAR, STYLES
from ..selection import closed
from ..text import visible
from .document import NOTES, Document, Place, index_of

Fragments = list[tuple[str, str]]
"""One row: pairs of a style and text."""

_ROLES = {role: style if style == "bold" else f"ansi{style}" for role, style in STYLES.items()}


class View:
    """The list of files or the diff, with the paths that are left out."""

    def __init__(self, diff: Diff) -> None:
        self._diff, self._outline, self._document = diff, diff.outline, Document(diff)
        self._every = frozenset(filter(None, self._outline.paths))
        self.left_out: frozenset[str] = frozenset()
        self.is_list = len(self._outline.rows) > 1
        self.height, self.message = 20, ""
        self._top, self._row, self._first_row = self._document.start, 0, 0
        self._text = ""

    @property
    def taken(self) -> frozenset[str]:
        return self._every - self.left_out

    @property
    def _has_choice(self) -> bool:
        return self._diff.ties is not None and len(self._every) > 1

    def _paths(self, row: int) -> Sequence[str]:
        start, end = self._outline.starts[row : row + 2]
        return [path for path in self._outline.paths[start:end] if path]

    def scroll(self, rows: int) -> None:
        if self.is_list:
            self._row = max(min(self._row + rows, len(self._outline.rows) - 1), 0)
        else:
            self._show(self._document.moved(self._top, rows))

    def _show(self, place: Place) -> None:
        self._top, self._row = place, self._document.row_of(place.file)

    def to_edge(self, step: int) -> None:
        if self.is_list:
            self.scroll(step * len(self._outline.rows))
        elif step < 0:
            self._show(self._document.start)
        else:
            self._show(self._document.moved(self._document.end, 2 - self.height))

    def to_file(self, step: int) -> None:
        if self._outline.rows:
            self._row = max(min(self._row + step, len(self._outline.rows) - 1), 0)
            self._top = Place(self._outline.starts[self._row])

    def switch(self) -> None:
        """Between the list and the diff, at the same file."""
        self.is_list = not self.is_list and bool(self._outline.rows)
        if self._document.row_of(self._top.file) != self._row:
            self.to_file(0)

    def toggle(self, *, every: bool = False) -> None:
        """Leave the file out or take it back, with all that cannot be parted from it."""
        if not self._has_choice or not self._diff.ties:
            self.message = "This can only be allowed or denied as a whole."
        elif every:
            self.left_out = frozenset() if self.left_out else self._every
        elif not (paths := self._paths(self._row)):
            self.message = "This is a change in git's data, and goes with that."
        else:
            adding = not self.left_out.isdisjoint(paths)
            wanted = self.taken.union(paths) if adding else self.taken.difference(paths)
            part, cause = closed(wanted, self._diff.ties(), adding=adding)
            self.left_out = self._every - part
            if cause:
                self.message = f"{len(part ^ wanted):,} more went with it: {cause}."

    def search(self, text: str = "", step: int = 1) -> None:
        """In the list, for a path. Without `text`, for the next match of the last one."""
        self._text = text or self._text
        if not self._text:
            return
        if self.is_list:
            rows = self._outline.rows
            order = range(self._row + (0 if text else step), len(rows) if step > 0 else -1, step)
            row = next((n for n in order if index_of(self._text, rows[n].id) >= 0), None)
            if row is not None:
                self._row = row
                return
            if not text:
                self.message = f"No further path has {visible(self._text)}"
                return
        start = self._document.start if self.is_list else self._top
        place, is_found = self._document.find(self._text, start, step, skip=not text)
        if place:
            self.is_list = False
            self._show(place)
            if not is_found:
                self.message = f"Not found so far. {'n' if step > 0 else 'N'} searches on."
        else:
            self.message = f"Not found {'below' if step > 0 else 'above'}: {visible(self._text)}"

    def body(self, width: int) -> Iterator[Fragments]:
        self._document.width = max(width - len(BAR) - 1, 1)
        return self._list(width) if self.is_list else self._diff_rows(width)

    def _list(self, width: int) -> Iterator[Fragments]:
        first = self._first_row = min(max(self._first_row, self._row - self.height + 1), self._row)
        for row in range(first, min(first + self.height, len(self._outline.rows))):
            yield self._heading(row, width, "reverse" if row == self._row else "")

    def _heading(self, row: int, width: int, style: str) -> Fragments:
        role, text = line_of(self._document.stat(row))
        paths, mark = self._paths(row), "    " if self._has_choice else ""
        if mark and paths:
            left = len(self.left_out.intersection(paths))
            mark = "[x] " if not left else "[ ] " if left == len(paths) else "[~] "
        text = mark + visible(text)
        if cell_len(text) >= width:  # A path ends with what matters most.
            columns, path = text[: len(mark) + 28], text[len(mark) + 28 :]
            room = max(width - len(columns) - 2, 0)
            text = f"{columns}…{set_cell_size(path[::-1], room)[::-1]}"
        return [(f"{_ROLES.get(role, '')} {style}", set_cell_size(text, width - 1))]

    def _diff_rows(self, width: int) -> Iterator[Fragments]:
        """The first row always names the file, so that no content is seen without its name."""
        document, rows = self._document, self.height
        places = list(itertools.islice(document.walk(self._top), rows))
        if places and places[0].file != NOTES and self._role(places[0]) != "heading":
            yield self._heading(self._row, width, "reverse")
            places = places[: rows - 1]
        for place in places:
            if (role := self._role(place)) == "heading":
                yield self._heading(document.row_of(place.file), width, "reverse")
            else:
                text = document.pieces(place.file, place.line)[place.piece]
                yield [("ansibrightblack", BAR), *self._marked(text, _ROLES.get(role, ""))]

    def _role(self, place: Place) -> str:
        return self._document.lines(place.file)[place.line][0]

    def _marked(self, text: str, style: str) -> Fragments:
        flags = re.IGNORECASE if self._text == self._text.lower() else 0
        parts = re.split(f"({re.escape(self._text)})", text, flags=flags) if self._text else [text]
        return list(zip(itertools.cycle((style, f"{style} bold underline")), parts))

    def status(self) -> str:
        rows, every = len(self._outline.rows), len(self._every)
        where = f"{self._row + 1:,} of {rows:,}" if rows else ""
        picked = f"{every - len(self.left_out):,} of {every:,} files picked"
        return self.message or (f"{where}  |  {picked}" if self._has_choice else where)

    def keys(self) -> str:
        pick = "x pick  a all/none  " if self._has_choice else ""
        if self.is_list:
            return f"Enter diff  {pick}/ search  n N next  q back to the question"
        return f"Tab files  [ ] file  {pick}/ search  n N next  q back"
