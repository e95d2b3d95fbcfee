"""Works out what storing a draft would supersede, and whether that needs approval.

Guarantees: without approval, no author supersedes a more trusted one, uses their quota, or puts
text into the core that a skill, plugin or server influenced.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

from .entry import ARCHIVE, CORE, GLOBAL, LOG, Author, Draft, MemoryEntry, Standing
from .store import Store

CORE_ROOM = 2000  # Characters, for each scope and standing.
MAX_UNTRUSTED = 2000  # Versions in one scope.
_OVERHEAD = 40


@frozen
class Revision:
    """A new version of an entry, and the version that it supersedes."""

    new: MemoryEntry
    old: MemoryEntry | None
    earlier_authors: Sequence[Author]
    """Of every earlier version, since approving one change does not approve the next."""

    @property
    def is_redundant(self) -> bool:
        """Whether the old entry is the same, permanent, as trusted and no more influenced."""
        if not (old := self.old) or not old.author.outranks(self.new.author):
            return False
        if not set(old.influences) <= set(self.new.influences):
            return False
        same = all(getattr(old, n) == getattr(self.new, n) for n in ("text", "tier", "lifetime"))
        return same and old.topic == self.new.topic and old.expires is None

    @property
    def draft(self) -> Draft:
        """The draft with every field filled in."""
        new = self.new
        replaces = new.id if self.old else None
        return Draft(new.text, new.scope, new.topic, new.tier, new.lifetime, replaces)

    @property
    def approval_reason(self) -> str | None:
        """Why it needs approval, or None."""
        new, old, author = self.new, self.old, self.new.author
        if not all(map(author.outranks, self.earlier_authors)):
            return "It supersedes an entry that someone else has written."
        touches_core = CORE in (new.tier, old and old.tier)
        if touches_core and author.subjects:
            return "The core is in every prompt, and this is not the agent's word alone."
        if touches_core and new.scope == GLOBAL:
            return "The global core is in the prompt of every workspace."
        return None

    def store_in(self, store: Store, question: str | None = None) -> MemoryEntry:
        if self.old and self.is_redundant:
            return self.old
        store.put(self.new, self.draft.key, question)
        return self.new


def revision_of(store: Store, draft: Draft, author: Author) -> Revision:
    """`draft` must have been checked. Call this inside `reading` or `writing`."""
    old = store.find(draft.replaces, draft.scope) if draft.replaces else None
    old = old or store.keyed(draft.scope, draft.key)
    # Otherwise a skill could claim a topic first, to shorten its lifetime or pass on its own text.
    may_inherit = old and set(old.influences) <= {subject.name for subject in author.subjects}
    base = old if may_inherit or draft.replaces else None
    tier = draft.tier or (base.tier if base else ARCHIVE)
    usual = "30d" if tier == LOG else "permanent"
    lifetime = draft.lifetime or (base.lifetime if base and base.tier == tier else usual)
    topic = draft.topic if draft.topic is not None else old.topic if old and may_inherit else ""
    name = (old.id, old.version + 1) if old else (store.fresh_id(), 1)
    new = MemoryEntry(*name, draft.text, topic, tier, draft.scope, lifetime, time.time(), author)
    revision = Revision(new, old, store.authors_of(new.id))
    if (rival := store.keyed(new.scope, revision.draft.key)) and rival.id != new.id:
        what = "topic" if topic else "text"
        raise FumehoodError(f"memory {rival.id} has that {what} already; change that one instead")
    if not revision.is_redundant:
        _check_room(store, new)
    return revision


def _check_room(store: Store, new: MemoryEntry) -> None:
    standing = new.author.standing
    shelves = [shelf for shelf in store.shelves([new.scope]) if shelf.standing is standing]
    if new.tier == CORE:
        core = [new, *(entry for entry in store.listed(shelves, [CORE]) if entry.id != new.id)]
        if (over := sum(len(e.text) + len(e.topic) + _OVERHEAD for e in core) - CORE_ROOM) > 0:
            message = f"the core of {new.scope} would be {over:,} characters over its {CORE_ROOM:,}"
            fix = "shorten this, put it in the archive, or move another entry there"
            raise FumehoodError(message, Outcome.REFUSED, fix)
    is_bound = standing is Standing.UNTRUSTED and not new.author.is_person
    if is_bound and sum(map(store.count_versions, shelves)) >= MAX_UNTRUSTED:
        message = f"{new.scope} has {MAX_UNTRUSTED:,} entries that skills had a say in, and is full"
        fix = "the user can make room: fumehood memory forget ID..."
        raise FumehoodError(message, Outcome.REFUSED, fix)


def cleaned(state: State, draft: Draft) -> Draft:
    """Validate a draft, and redact its secrets."""
    draft.checked()  # Refuse an oversized draft before searching it for secrets.
    text, topic = state.redactor.text(draft.text), draft.topic and state.redactor.text(draft.topic)
    if state.redactor.text(draft.scope) != draft.scope:
        raise FumehoodError("the name of a scope cannot hold a secret")
    return replace(draft, text=text, topic=topic).checked()
