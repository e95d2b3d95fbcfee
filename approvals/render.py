"""Rendering a question and its diff for a terminal.

Guarantees: no text from a call is read as markup or reaches the terminal as a control code; and
every row of it is prefixed with a bar, so that none can pass for a row of the question.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

from rich.cells import chop_cells
from rich.console import Console
from rich.text import Text

from .question import Question
from .text import shortened, visible

Line = tuple[str, str]
"""A role, and raw text."""

_STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "note": "yellow"}
_LISTED = 8
_BAR = "│ "


class QuestionRenderer:
    """Formats and prints the heading, diff rows and summary of a question."""

    def __init__(self, file: IO[str]) -> None:
        self._console = Console(file=file, markup=False, highlight=False, emoji=False)

    def write(self, rows: Iterable[Text], end: str = "\n") -> None:
        for row in rows:
            self._console.print(row, soft_wrap=True, end=end)

    def rows(self, lines: Iterable[Line], *, barred: bool = True) -> Iterator[Text]:
        width = max(self._console.width - len(_BAR) - 1, 10)
        for role, raw in lines:
            text, style = visible(raw.expandtabs(4)), _STYLES.get(role, "")
            if not barred:
                yield Text(text, style)
                continue
            for start in range(0, max(len(text), 1), width * 50):
                for piece in chop_cells(text[start : start + width * 50], width) or [""]:
                    yield Text.assemble((_BAR, "dim"), (piece, style))

    def heading(self, question: Question) -> Iterator[Text]:
        wants = {
            "changes": "wants to change the workspace",
            "conflict": "made changes that conflict with something outside the call",
            "call": "wants to run this",
            "request": "wants to use the network",
        }.get(question.kind) or visible(question.context["proposal"]["wish"])
        yield Text(f"fumehood: {visible(question.chain[-1])} {wants}", "bold")
        facts = [
            f"question {question.id}, chain {' > '.join(question.chain)}",
            f"in {question.workspace}",
        ]
        if question.kind != "call":
            facts.append(f"by {shortened(question.command, 160)}")
        yield from self.rows(("", fact) for fact in facts)

    def summary(self, question: Question) -> Iterator[Text]:
        """What an approval would cover, with the items that cannot be granted first."""
        items = sorted(question.items, key=lambda item: item.grantable)
        in_git = [i for i in items if i.grantable and i.target.startswith(".git/")]
        items = [i for i in items if not (i.grantable and i.target.startswith(".git/"))]
        rule, lines = "", list[Line]()
        for item in items[:_LISTED]:
            if item.rule != rule:
                rule = item.rule
                lines.append(("" if item.grantable else "note", shortened(rule, 300)))
            lines.append(("file", f"  {item.action} {_elided(item.target)}"))
        for action, count in Counter(item.action for item in items[_LISTED:]).items():
            lines.append(("file", f"  {action} {count:,} more"))
        if in_git:
            lines.append(("file", f"  {len(in_git):,} files of git's own data in .git"))
        if question.offers:
            lasts = min((i.grant_seconds for i in items if i.grant_seconds), default=None)
            always = f"always, for {_duration(lasts)}" if lasts else "always"
            lines.append(("", f"{always}: {', '.join(_elided(str(s)) for s in question.offers)}"))
        if question.needs_other_approver:
            lines.append(("note", "Only someone other than the requester can allow this."))
        if question.answered is None:
            state = f"open until {_timestamp(question.expires)}"
        else:
            who = shortened(question.answered_by, 200)
            state = f"answered by {who} at {_timestamp(question.answered)}"
        yield Text(f"Question {question.id}, {state}:", "bold")
        yield from self.rows(lines)


def _elided(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:80]}…{text[-79:]}"


def _duration(seconds: float) -> str:
    units = {"d": 86400, "h": 3600, "m": 60}
    whole = (f"{seconds / size:g}{unit}" for unit, size in units.items() if seconds % size == 0)
    return next(whole, f"{seconds:g}s")


def _timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
