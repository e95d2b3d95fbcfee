"""The text of a diffstat. The path ends each row, so that it cannot pass for another column."""

import itertools
from collections.abc import Iterator, Sequence

from .diff import Diff, FileStat, Line, Risk
from .text import elided

_ROLES = {Risk.DELETION: "removed", Risk.RENAME: "", Risk.ORDINARY: ""}
_LABELS = {Risk.HOST_RUNS: "host runs", Risk.EXECUTABLE: "executable", Risk.FLAGGED: "attention"}
_KINDS = {
    Risk.DELETION: "deleted",
    Risk.HOST_RUNS: "that the host runs or obeys",
    Risk.EXECUTABLE: "made executable",
    Risk.FLAGGED: "for your attention",
    Risk.RENAME: "renamed",
    Risk.ORDINARY: "changed",
    Risk.GENERATED: "generated",
    Risk.GIT_DATA: "of git's data",
}
_ALL_UP_TO, _OF_EACH_RISK = 10, 5
_MOST_COUNTED_FILES, _MOST_COUNTED_BYTES = 1000, 16 << 20


def line_of(row: FileStat) -> Line:
    label, path = _LABELS.get(row.risk, row.change), elided(row.id)
    if row.risk is Risk.RENAME:
        label = "moved from" if row.deleted else "moved to"
    elif row.risk is Risk.DELETION:
        label = "delete" if row.deleted else "replace"
    elif row.risk >= Risk.GENERATED:
        label = "generated" if row.kind == "generated" else "git's data"
    if row.is_whole_folder:
        size = _files(row.files)
        path += f"/ ({row.deleted:,} deleted)" if 0 < row.deleted < row.files else "/"
    elif row.added or row.removed:
        size = _signed(row.added or 0, row.removed or 0)
    else:
        size = "" if row.kind == "file" else row.kind
    is_plain = row.risk >= Risk.GENERATED
    return "" if is_plain else _ROLES.get(row.risk, "note"), f"{label:<10} {size:>15}  {path}"


def total_of(rows: Sequence[FileStat], *, is_counted: bool = True) -> Line:
    parts = [_files(sum(row.files for row in rows))]
    if deleted := sum(row.deleted for row in rows if row.risk is Risk.DELETION):
        parts.append(f"{deleted:,} deleted")
    lines = _signed(sum(row.added or 0 for row in rows), sum(row.removed or 0 for row in rows))
    return "file", ", ".join([*parts, f"{lines} lines"] if lines and is_counted else parts)


def overview(diff: Diff) -> Iterator[Line]:
    """The totals, and the first rows of each risk: many deletions must not bury a hook."""
    outline = diff.outline
    rows, places = outline.rows, range(len(outline.rows))
    if not rows:
        return
    most = _ALL_UP_TO if len(rows) <= _ALL_UP_TO else _OF_EACH_RISK
    groups = [list(some) for _, some in itertools.groupby(places, lambda n: rows[n].risk)]
    single = [outline.sizes[outline.starts[n]] for n in places if not rows[n].is_whole_folder]
    is_counted = len(single) <= _MOST_COUNTED_FILES and sum(single) <= _MOST_COUNTED_BYTES
    numbers = places if is_counted else [number for some in groups for number in some[:most]]
    counted = dict(zip(numbers, diff.stat(numbers), strict=True))
    yield total_of(list(counted.values()) if is_counted else rows, is_counted=is_counted)
    for some in groups:
        yield from (line_of(counted[number]) for number in some[:most])
        if more := sum(rows[number].files for number in some[most:]):
            role = line_of(rows[some[0]])[0]
            yield role, f"{'':<10} {'…':>15}  and {more:,} more {_KINDS[rows[some[0]].risk]}"


def _files(number: int) -> str:
    return f"{number:,} file{'' if number == 1 else 's'}"


def _signed(added: int, removed: int) -> str:
    return " ".join(f"{sign}{n:,}" for sign, n in (("+", added), ("-", removed)) if n)
