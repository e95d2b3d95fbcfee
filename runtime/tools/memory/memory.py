"""Lets a program read, change and export a workspace's memory, as the user."""

import builtins
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from fumehood.approvals import visible
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import OnState, PathLike

from .entry import LOG, TIERS, WORKSPACE, Author, Draft, MemoryEntry, checked_scope, one_of
from .proposing import questions_about
from .revision import cleaned, revision_of
from .search import MAX_QUERY, search
from .store import ALL_TIME, Shelf, Store, day_span

MAX_RESULTS = 1000
_MODEL_KEYS, _SHORTEST_KEY = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), 12
_Entries = builtins.list[MemoryEntry]


class Memory(OnState):
    """A workspace's entries and the global ones. The policy binds the model's tools, not this."""

    def __init__(self, workspace: PathLike = ".", *, home: PathLike | None = None) -> None:
        super().__init__(home, workspace)
        self._store = Store(self._state.folder, self._state.workspace)

    def close(self) -> None:
        self._store.close()
        super().close()

    @explained()
    def list(
        self, *, tier: str | None = None, scope: str | None = None, day: str | None = None
    ) -> _Entries:
        """Newest first."""
        tiers = [chosen] if (chosen := one_of(TIERS, tier, "tier")) else TIERS
        span = day_span(day) if day else ALL_TIME
        with self._store.reading():
            return self._store.listed(self._shelves(scope), tiers, span)

    @explained()
    def search(self, query: str, *, scope: str | None = None, limit: int = 10) -> _Entries:
        """The best first: up to `limit` that carry no influence, and then as many that do."""
        if not query.strip() or len(query) > MAX_QUERY:
            raise FumehoodError(f"a query must have 1 to {MAX_QUERY:,} characters")
        if not 1 <= limit <= MAX_RESULTS:
            raise FumehoodError(f"the limit must be from 1 to {MAX_RESULTS:,}")
        with self._store.reading():
            return search(self._store, self._shelves(scope), query, limit)

    @explained()
    def history(self, entry_id: str) -> _Entries:
        """An entry's versions, the current one last."""
        with self._store.reading():
            return self._store.versions(self._store.find(entry_id).id)

    @explained()
    def add(
        self,
        text: str,
        *,
        topic: str | None = None,
        tier: str | None = None,
        scope: str = WORKSPACE,
        lifetime: str | None = None,
    ) -> MemoryEntry:
        """It supersedes the entry of that scope which has the same topic."""
        draft = self._cleaned(Draft(text, scope, topic, tier, lifetime))
        with self._store.writing():
            return self._write("memory add", draft, Author(is_person=True))

    @explained()
    def edit(
        self,
        entry_id: str,
        text: str | None = None,
        *,
        topic: str | None = None,
        tier: str | None = None,
        lifetime: str | None = None,
        own: bool = False,
    ) -> MemoryEntry:
        """Store a new version by the user. It keeps the entry's influence, unless `own` is set."""
        old = self.history(entry_id)[-1]
        draft = Draft(old.text if text is None else text, old.scope, topic, tier, lifetime, old.id)
        draft = self._cleaned(replace(draft, topic=old.topic) if topic is None else draft)
        author = Author((), () if own else old.author.subjects, is_person=True)
        with self._store.writing():
            if self._store.find(old.id) != old:
                raise FumehoodError(f"memory {old.id} was changed meanwhile", fix="try again")
            return self._write("memory edit", draft, author)

    @explained()
    def forget(self, *entry_ids: str) -> _Entries:
        """Erase entries, their histories and the questions that showed them: all or none."""
        store, state = self._store, self._state
        with store.reading():
            entries = [*{entry.id: entry for entry in map(store.find, entry_ids)}.values()]
            ids = [entry.id for entry in entries]
            versions = [version for one in ids for version in store.versions(one)]
        state.audit.append("memory forget", workspace=state.workspace, entries=ids)
        for question in (questions := questions_about(state, versions)):
            with state.history.lock(question.workspace):
                state.queue.erase(question.id)
        store.erase(entries)
        if questions:
            state.approvals_db.rewrite()
        return entries

    @explained()
    def export(self, *, scope: str | None = None, history: bool = False) -> str:
        """As Markdown."""
        with self._store.reading():
            entries = self._store.listed(self._shelves(scope), TIERS)[::-1]
            versions = [self._store.versions(e.id) if history else [e] for e in entries]
        return "\n\n".join(_markdown_blocks(self._state.workspace, versions)) + "\n"

    def _cleaned(self, draft: Draft) -> Draft:
        """The user may paste a model's key that is only in the environment."""
        state = self._state
        for name in _MODEL_KEYS:
            if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY:
                state.redactor.learn(name, key)
        return cleaned(state, draft)

    def _shelves(self, scope: str | None) -> builtins.list[Shelf]:
        return self._store.shelves(None if scope is None else [checked_scope(scope)])

    def _write(self, event: str, draft: Draft, author: Author) -> MemoryEntry:
        entry = revision_of(self._store, draft, author).store_in(self._store)
        about = {"workspace": self._state.workspace, "scope": entry.scope, "entries": [entry.id]}
        self._state.audit.append(event, **about, influence=entry.influences)
        return entry


def _markdown_blocks(workspace: str, entries: Sequence[Sequence[MemoryEntry]]) -> Iterator[str]:
    """Each entry is a list of versions. Authors' text goes in code spans, so it is never markup."""

    def section(versions: Sequence[MemoryEntry]) -> tuple[int, str]:
        last = versions[-1]
        title = f"Log of {last.day}" if last.tier == LOG else last.tier.title()
        return TIERS.index(last.tier), title

    yield f"# Memory of {_code(workspace)}"
    for (_, title), some in groupby(sorted(entries, key=section), section):
        yield f"## {title}"
        for *earlier, last in some:
            yield f"### {last.id}"
            yield from _version_blocks(last, "")
            for entry in reversed(earlier):
                yield from _version_blocks(entry, f"Superseded, version {entry.version}. ")


def _version_blocks(entry: MemoryEntry, lead: str) -> Iterator[str]:
    topic = f"Topic {_code(entry.topic)}. " if entry.topic else ""
    facts = f"Scope {_code(entry.scope)}, {entry.lifetime}, {entry.day}, by {_code(entry.byline)}."
    yield lead + topic + facts
    text = "\n".join(visible(line.expandtabs(4)) for line in entry.text.split("\n"))
    fence = _ticks(text, 3)
    yield f"{fence}text\n{text}\n{fence}"


def _code(raw: str) -> str:
    ticks = _ticks(text := visible(raw), 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
