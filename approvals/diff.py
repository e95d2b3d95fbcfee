"""A diff that can be read line by line, summed up, or opened at any file."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

from fumehood.frozen import frozen

from .selection import Tie

Line = tuple[str, str]
"""A role (`file`, `hunk`, `added`, `removed`, `context` or `note`), and raw text."""


class Risk(IntEnum):
    """Why a change deserves a look, in the order in which changes are shown."""

    DELETION = 0
    HOST_RUNS = 1
    EXECUTABLE = 2
    FLAGGED = 3
    """It is asked about for another reason of its own, such as a conflict."""
    RENAME = 4
    ORDINARY = 5
    GENERATED = 6
    GIT_DATA = 7


@frozen
class FileStat:
    """One row of a diffstat: a path, or a folder that stands for the changes in it."""

    id: str
    """The path in the workspace."""
    change: str
    """`create`, `modify` or `delete`."""
    kind: str
    """`file`, `link`, `folder` or `special`; for a whole folder, `generated` or `git`."""
    risk: Risk
    files: int = 1
    deleted: int = 0
    """How many of those files are deleted."""
    added: int | None = None
    removed: int | None = None
    """Lines. None for a whole folder, and for content that is not shown."""

    @property
    def is_whole_folder(self) -> bool:
        return self.kind in ("generated", "git")


@frozen
class Outline:
    """The rows of a diffstat, without their lines. Each row has one or more files of the diff."""

    rows: Sequence[FileStat]
    paths: Sequence[str]
    """Of the files, in order. Empty for one that cannot be picked."""
    sizes: Sequence[int]
    starts: Sequence[int]
    """Where each row's files start, and where the last one's end."""
    read: Callable[[Sequence[int]], Iterator[list[Line]]]
    """Gives the lines of each of these files."""
    notes: Sequence[Line] = ()
    """Lines that come before the first file."""


class Diff(Iterator[Line]):
    """The lines of a question or a checkpoint, riskiest file first. They are read as needed."""

    def __init__(
        self,
        outline: Callable[[], Outline],
        shown: Callable[[Iterable[Line]], Iterable[Line]] = iter,
        ties: Callable[[], Sequence[Tie]] | None = None,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """All text passes through `shown`, and all reading happens within `guard`.

        Without `ties`, no part of it can be picked.
        """
        self._outline, self._shown, self.ties, self._guard = outline, shown, ties, guard
        self._lines = self._every_line()

    @classmethod
    def of(cls, lines: Iterator[Line]) -> "Diff":
        """For lines that were stored or made up elsewhere. They keep their order."""
        return lines if isinstance(lines, Diff) else cls(lambda: outline_of(lines))

    def __next__(self) -> Line:
        return next(self._lines)

    def _every_line(self) -> Iterator[Line]:
        yield from self.notes()
        for lines in self.files(range(len(self.outline.paths))):
            yield from lines

    @cached_property
    def outline(self) -> Outline:
        with self._guard():
            outline = self._outline()
            names = list(self._shown(("file", row.id) for row in outline.rows))
        pairs = zip(outline.rows, names, strict=True)
        rows = [row if row.id == name else replace(row, id=name) for row, (_, name) in pairs]
        return replace(outline, rows=rows)

    def notes(self) -> list[Line]:
        with self._guard():
            return list(self._shown(self.outline.notes))

    def files(self, numbers: Sequence[int]) -> Iterator[list[Line]]:
        with self._guard():
            yield from (list(self._shown(lines)) for lines in self.outline.read(numbers))

    def stat(self, numbers: Sequence[int] | None = None) -> list[FileStat]:
        """These rows, by default all, with their lines counted."""
        rows, starts = self.outline.rows, self.outline.starts
        numbers = range(len(rows)) if numbers is None else numbers
        single = [number for number in numbers if not rows[number].is_whole_folder]
        with self._guard():
            files = self.outline.read([starts[number] for number in single])
            counted = {n: _counted(rows[n], lines) for n, lines in zip(single, files, strict=True)}
        return [counted.get(number, rows[number]) for number in numbers]


def _counted(row: FileStat, lines: list[Line]) -> FileStat:
    roles = [role for role, _ in lines]
    if "hunk" not in roles:
        return row
    return replace(row, added=roles.count("added"), removed=roles.count("removed"))


def by_file(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """The lines before the first file, and then those of each."""
    current = list[Line]()
    for line in lines:
        if line[0] == "file" and line[1].startswith("--- "):
            yield current
            current = []
        current.append(line)
    yield current


def header_row(lines: Sequence[Line]) -> FileStat:
    """As much as a file's two header lines tell."""
    old, new = (text[4:] for _, text in itertools.islice(itertools.cycle(lines), 2))
    if new == "/dev/null":
        return FileStat(old.removeprefix("a/"), "delete", "file", Risk.DELETION, deleted=1)
    change = "create" if old == "/dev/null" else "modify"
    return FileStat(new.removeprefix("b/"), change, "file", Risk.ORDINARY)


def outline_of(lines: Iterable[Line]) -> Outline:
    notes, *files = by_file(lines)
    return Outline(
        list(map(header_row, files)),
        [""] * len(files),
        [sum(len(text) for _, text in file) for file in files],
        range(len(files) + 1),
        lambda numbers: (files[number] for number in numbers),
        notes,
    )
