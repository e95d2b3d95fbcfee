"""For programs: a workspace's memory, as its person sees and changes it."""

import builtins
import contextlib
import os
from dataclasses import replace

from fumehood.credentials import StoreError
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.state.state import OnState, PathLike

from .days import ALWAYS, span_of
from .entry import TIERS, WORKSPACE, Author, Draft, MemoryEntry, checked_scope, one_of
from .markdown import markdown
from .proposing import questions_about
from .revision import cleaned, revision_of
from .search import MAX_QUERY, search
from .store import Shelf, Store

MAX_RESULTS = 1000
_MODEL_KEYS, _SHORTEST_KEY = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), 12
_Entries = builtins.list[MemoryEntry]


class Memory(OnState):
    """Its entries and the global ones. The policy binds the model's tools, and not this."""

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
        with self._store.reading():
            return self._store.listed(self._shelves(scope), tiers, span_of(day) if day else ALWAYS)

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
        """Its versions, the one that holds last."""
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
        """A new version, which is the person's. It keeps its influence, unless `own` is set."""
        old = self.history(entry_id)[-1]
        draft = Draft(old.text if text is None else text, old.scope, topic, tier, lifetime, old.id)
        draft = self._cleaned(replace(draft, topic=old.topic) if topic is None else draft)
        author = Author((), () if own else old._author.subjects, is_person=True)
        with self._store.writing():
            if self._store.find(old.id) != old:
                raise FumehoodError(f"memory {old.id} was changed meanwhile", fix="try again")
            return self._write("memory edit", draft, author)

    @explained()
    def forget(self, *entry_ids: str) -> _Entries:
        """With their histories, and the questions that showed them. All are found, or none goes."""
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
            state.questions.rewrite()
        return entries

    @explained()
    def export(self, *, scope: str | None = None, history: bool = False) -> str:
        """As Markdown."""
        with self._store.reading():
            entries = self._store.listed(self._shelves(scope), TIERS)[::-1]
            versions = [self._store.versions(e.id) if history else [e] for e in entries]
        return markdown(self._state.workspace, versions)

    def _cleaned(self, draft: Draft) -> Draft:
        """A person may paste any secret, so all are fetched that need no password."""
        state = self._state
        for name in _MODEL_KEYS:
            if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY:
                state.redactor.learn(name, key)
        secrets = state.secrets()
        for kind in {secret.store for secret in secrets}:
            with contextlib.suppress(StoreError):  # A store that is shut is tried once.
                for secret in secrets:
                    if secret.store == kind and not state.vault.needs_password(secret):
                        state.redactor.learn(secret.binding.name, state.vault.value(secret))
        return cleaned(state, draft)

    def _shelves(self, scope: str | None) -> builtins.list[Shelf]:
        return self._store.shelves(None if scope is None else [checked_scope(scope)])

    def _write(self, event: str, draft: Draft, author: Author) -> MemoryEntry:
        entry = revision_of(self._store, draft, author).store_in(self._store)
        about = {"workspace": self._state.workspace, "scope": entry.scope, "entries": [entry.id]}
        self._state.audit.append(event, **about, influence=entry.influences)
        return entry
