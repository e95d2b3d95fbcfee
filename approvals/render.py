"""Rendering a question and its diff for a terminal.

Guarantees: no text from a call is read as markup or reaches the terminal as a control code; and
every row of it is prefixed with a bar, so that none can pass for a row of the question.
"""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style

from .diff import Diff, Line, Outline
from .diffstat import overview
from .question import Item, Question
from .text import elided, pieces, shortened, visible

STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "note": "yellow"}
BAR = "│ "
_LISTED, _LISTED_OF_MANY = 8, 3
_ROWS_AT_ONCE = 2000


class Row(NamedTuple):
    """One row of the screen. Its text is safe to print."""

    text: str
    style: str = ""
    bar: str = ""

    @property
    def plain(self) -> str:
        return self.bar + self.text

    def __str__(self) -> str:
        return self.plain


class QuestionRenderer:
    """Formats and prints the heading, diffstat, diff rows and summary of a question."""

    def __init__(self, file: IO[str]) -> None:
        """The file decides on the width and the colours."""
        self._file, self._console = file, Console(file=file)
        self._codes: dict[str, list[str]] = {}
        self.height = self._console.height

    def styled(self, text: str, style: str) -> str:
        if style not in self._codes:
            found, system = Style.parse(style), COLOR_SYSTEMS.get(self._console.color_system or "")
            found = found.without_color if self._console.no_color else found
            self._codes[style] = found.render("\0", color_system=system).split("\0")
        start, end = self._codes[style]
        return f"{start}{text}{end}" if text else ""

    def text(self, rows: Iterable[Row]) -> Iterator[str]:
        """Many rows at a time: printing each through rich would take minutes for a large diff."""
        lines = (f"{self.styled(bar, 'dim')}{self.styled(t, style)}\n" for t, style, bar in rows)
        while block := "".join(itertools.islice(lines, _ROWS_AT_ONCE)):
            yield block

    def write(self, rows: Iterable[Row]) -> None:
        self._file.writelines(self.text(rows))
        self._file.flush()

    def rows(self, lines: Iterable[Line], *, barred: bool = True) -> Iterator[Row]:
        width = max(self._console.width - len(BAR) - 1, 10)
        for role, raw in lines:
            style = STYLES.get(role, "")
            if barred:
                yield from (Row(piece, style, BAR) for piece in pieces(raw, width))
            else:
                yield Row(visible(raw.expandtabs(4)), style)

    def heading(self, question: Question) -> Iterator[Row]:
        is_secret = all(item.action == "secret" for item in question.items)
        wants = {
            "changes": "wants to change the workspace",
            "conflict": "made changes that conflict with something outside the call",
            "call": "wants to run this",
            "request": "wants to use a secret" if is_secret else "wants to use the network",
        }.get(question.kind) or visible(question.context["proposal"]["wish"])
        yield Row(f"fumehood: {visible(question.chain[-1])} {wants}", "bold")
        facts = [
            f"question {question.id}, chain {' > '.join(question.chain)}",
            f"in {question.workspace}",
        ]
        if question.kind != "call":
            facts.append(f"by {elided(question.command)}")
        yield from self.rows(("", fact) for fact in facts)

    def overview(self, question: Question, diff: Diff) -> Iterator[Row]:
        """A short diffstat, if the question holds changes."""
        return self.rows(overview(diff) if question.holds_stage else ())

    def summary(self, question: Question, diff: Diff) -> Iterator[Row]:
        """What an approval would cover, by rule and in the order of the diffstat."""
        lines = list(_items(question.items, diff.outline))
        if question.offers:
            lasts = min((i.grant_seconds for i in question.items if i.grant_seconds), default=None)
            always = f"always, for {_duration(lasts)}" if lasts else "always"
            lines.append(("", f"{always}: {', '.join(elided(str(s)) for s in question.offers)}"))
        for key, paths in question.context.get("left_out", {}).items():
            lines.append(("note", f"{len(paths):,} more were left out: fumehood recover {key}"))
        if question.needs_other_approver:
            lines.append(("note", "Only someone other than the requester can allow this."))
        if question.answered is None:
            state = f"open until {_timestamp(question.expires)}"
        else:
            who = shortened(question.answered_by, 200)
            state = f"answered by {who} at {_timestamp(question.answered)}"
        yield Row(f"Question {question.id}, {state}:", "bold")
        yield from self.rows(lines)


def _items(items: Sequence[Item], outline: Outline) -> Iterator[Line]:
    """Each rule names some of its own, so that none is buried under those of another."""
    spans = enumerate(itertools.pairwise(outline.starts))
    places = {outline.paths[n]: row for row, (start, end) in spans for n in range(start, end)}
    places = {row.id: number for number, row in enumerate(outline.rows)} | places
    by_rule = defaultdict[str, list[Item]](list)
    for item in sorted(items, key=lambda i: (places.get(i.target, len(places)), i.grantable)):
        by_rule[item.rule].append(item)
    for number, (rule, some) in enumerate(by_rule.items()):
        if number == _LISTED:
            more = sum(map(len, list(by_rule.values())[number:]))
            yield "file", f"  {more:,} more, under other rules"
            return
        names = Counter((item.action, _name(item, places, outline)) for item in some)
        is_long = len(items) > _LISTED and len(outline.rows) > 0
        most = _LISTED_OF_MANY if is_long and len(names) > _LISTED_OF_MANY + 1 else _LISTED
        yield "" if some[0].grantable else "note", shortened(rule, 300)
        left = Counter[str]()
        for place, ((action, name), files) in enumerate(names.items()):
            if place >= most:
                left[action] += files
            elif name == ".git/":
                yield "file", f"  {files:,} files of git's own data in .git"
            else:
                inside = f" ({files:,} files)" if files > 1 else ""
                yield "file", f"  {action} {elided(name)}{inside}"
        yield from (("file", f"  {action} {files:,} more") for action, files in left.items())


def _name(item: Item, places: dict[str, int], outline: Outline) -> str:
    row = outline.rows[places[item.target]] if item.target in places else None
    if row is None and item.target.startswith(".git/") and not item.rule.startswith("built-in "):
        return ".git/"
    return f"{row.id}/" if row and row.is_whole_folder else item.target


def _duration(seconds: float) -> str:
    units = {"d": 86400, "h": 3600, "m": 60}
    whole = (f"{seconds / size:g}{unit}" for unit, size in units.items() if seconds % size == 0)
    return next(whole, f"{seconds:g}s")


def _timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
