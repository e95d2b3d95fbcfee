"""Entries as Markdown. Whatever an author wrote stands in code, where nothing is markup."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from fumehood.approvals import visible

from .entry import ARCHIVE, CORE, LOG, MemoryEntry


def markdown(workspace: str, entries: Sequence[Sequence[MemoryEntry]]) -> str:
    """Each entry is given as its versions, the last one last."""
    return "\n\n".join(_blocks(workspace, entries)) + "\n"


def _blocks(workspace: str, entries: Sequence[Sequence[MemoryEntry]]) -> Iterator[str]:
    def section(versions: Sequence[MemoryEntry]) -> tuple[int, str]:
        last = versions[-1]
        return {CORE: (0, "Core"), LOG: (1, f"Log of {last.day}"), ARCHIVE: (2, "Archive")}[
            last.tier
        ]

    yield f"# Memory of {_span(workspace)}"
    for (_, title), some in groupby(sorted(entries, key=section), section):
        yield f"## {title}"
        for *earlier, last in some:
            yield f"### {last.id}"
            yield from _version(last, "")
            for entry in reversed(earlier):
                yield from _version(entry, f"Superseded, version {entry.version}. ")


def _version(entry: MemoryEntry, lead: str) -> Iterator[str]:
    topic = f"Topic {_span(entry.topic)}. " * bool(entry.topic)
    facts = f"Scope {_span(entry.scope)}, {entry.lifetime}, {entry.day}, by {_span(entry.byline)}."
    yield lead + topic + facts
    text = "\n".join(visible(line.expandtabs(4)) for line in entry.text.split("\n"))
    fence = _ticks(text, 3)
    yield f"{fence}text\n{text}\n{fence}"


def _span(raw: str) -> str:
    ticks = _ticks(text := visible(raw), 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
