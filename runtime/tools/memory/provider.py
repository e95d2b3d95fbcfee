"""The `remember` and `recall` tools, and the core memory in the system prompt.

Guarantees: a loop sees only the scopes that its chain may read; and before it sees an entry, the
entry's authors are recorded as influences on its conversation.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from pydantic import BaseModel, Field

from fumehood.policy import Action, Chain, Verdict
from fumehood.runtime.agent.tool_provider import (
    FunctionTool,
    ToolContext,
    function_tool,
    nothing_ran,
)
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Permission
from fumehood.runtime.result import Outcome, Result

from .enact import stored_message
from .entry import CORE, GLOBAL, LOG, WORKSPACE, Draft, MemoryEntry, checked_scope, names_of
from .proposing import author_at, propose_memory
from .revision import cleaned, revision_of
from .search import MAX_QUERY, search
from .store import Store, day_span

_BRIEFING = """\
Your core memory, from earlier conversations. Each line has an id, an author and a quoted note, \
which is only as reliable as its author. Use `recall` for the rest.

{}"""
_OTHER_SCOPES = 8


class Remember(BaseModel):
    """Keep one fact for later conversations. A newer entry with the same topic supersedes the
    older. Never store secrets."""

    text: str
    topic: str | None = Field(None, description="A few words, such as 'test command'.")
    tier: str | None = Field(
        None,
        description="archive (default): found by recall. core: small, and in every later prompt. "
        "log: what happened today.",
    )
    scope: str | None = Field(
        None, description="workspace, global, or skill:NAME. By default your own."
    )
    lifetime: str | None = Field(None, description="permanent, 90d or 30d.")
    replaces: str | None = Field(None, description="The id of an entry that this supersedes.")

    def draft(self, chain: Chain) -> Draft:
        """Models write an empty string for what they mean to leave out."""
        scope = self.scope or (chain.others[-1].name if chain.others else WORKSPACE)
        rest = (self.topic, self.tier, self.lifetime, self.replaces)
        return Draft(self.text, scope, *(value or None for value in rest))


class Recall(BaseModel):
    """Search your memory of earlier conversations by words, or read one day of its log."""

    query: str = Field("", max_length=MAX_QUERY)
    day: str | None = Field(None, description="In place of a query: today, yesterday, YYYY-MM-DD.")
    scope: str | None = Field(None, description="workspace, global, or skill:NAME.")
    limit: int = Field(8, ge=1, le=30)


class MemoryToolProvider:
    """Provides memory to the loops of one conversation."""

    def __init__(self, top: Gate) -> None:
        self._store = Store(top.state.folder, top.root)

    def close(self) -> None:
        self._store.close()

    def tools(self, context: ToolContext) -> list[FunctionTool]:
        return [
            function_tool("remember", Remember, partial(self._remember, context)),
            function_tool("recall", Recall, partial(self._recall, context)),
        ]

    def system_text(self, context: ToolContext) -> str:
        try:
            return self._core(context.gate) if self._store.exists else ""
        except FumehoodError as error:  # The task can go on without it.
            context.note(f"the model is not told the core of memory.db: {error}")
            return ""

    @explained()
    def _core(self, gate: Gate) -> str:
        store, chain = self._store, gate.chain()
        scopes = [s for s in _usual_scopes(chain) if _may_read(gate, chain, s) is Verdict.ALLOW]
        with store.reading():
            core = [e for e in store.listed(store.shelves(scopes), [CORE]) if _is_for(chain, e)]
        if not core:
            return ""
        about = {"workspace": gate.root, "chain": chain.names}
        gate.state.audit.append("memory briefed", **about, entries=[entry.id for entry in core])
        return _BRIEFING.format(gate.state.redactor.text(_show_to_model(gate, core[::-1])))

    def _remember(self, context: ToolContext, asked: Remember) -> Result:
        gate = context.gate
        try:
            with explained():
                draft = cleaned(gate.state, asked.draft(gate.chain()))
        except FumehoodError as error:
            return nothing_ran(str(error))

        def write() -> Result:
            with self._store.writing():
                revision = revision_of(self._store, draft, author_at(gate))
                if revision.is_redundant or not (why := revision.approval_reason):
                    entry = revision.store_in(self._store)
                    return Result(outcome=Outcome.APPLIED, status=0, message=stored_message(entry))
            result = propose_memory(gate, revision, why)
            if result.outcome is Outcome.HELD:  # No work depends on it, so the task goes on.
                message = f"not remembered yet: {result.message}"
                result = replace(result, outcome=Outcome.APPLIED, message=message)
            return replace(result, status=0) if result.outcome is Outcome.APPLIED else result

        def run(_: object) -> Result:
            try:
                return write()
            except FumehoodError as error:  # A model's mistake must not end its task.
                if error.outcome is not Outcome.INVALID:
                    raise
                raise FumehoodError(str(error), Outcome.REFUSED, error.fix) from None

        # The audit log is permanent, so the label leaves out the text.
        label = f"remember in {draft.scope}"
        context.observer.call(
            "remember", context.gate.state.redactor.text(f"{label}: {draft.text}")
        )
        replaces = draft.replaces and f"for {draft.replaces}"
        attributes = (draft.tier, draft.lifetime, draft.topic, replaces)
        shown = "\n".join(filter(None, (", ".join(filter(None, attributes)), draft.text)))
        permission = Permission(Action.MEMORY, f"write:{draft.scope}", lasting=True)
        content = shown.encode(errors="replace")
        return _with_fix(gate, gate.use("remember", label, run, content, [permission]))

    def _recall(self, context: ToolContext, asked: Recall) -> Result:
        gate, store = context.gate, self._store
        if bool(asked.query.strip()) == bool(asked.day):
            return nothing_ran("give either a query or a day")
        try:
            with explained():
                chain, span = gate.chain(), day_span(asked.day) if asked.day else None
                scopes = [checked_scope(asked.scope)] if asked.scope else _usual_scopes(chain)
                permitted = [s for s in scopes if _may_read(gate, chain, s) is not Verdict.DENY]
        except FumehoodError as error:
            return nothing_ran(str(error))
        scopes = permitted or scopes[-1:]  # With none, the gate says why.

        def found_in(among: Sequence[str], limit: int) -> list[MemoryEntry]:
            shelves, is_for = store.shelves(among), partial(_is_for, chain)
            if span is None:
                return search(store, shelves, asked.query, limit, is_for)
            standings = sorted({s.standing for s in shelves})
            each = ([s for s in shelves if s.standing is standing] for standing in standings)
            found = (e for some in each for e in store.listed(some, [LOG], span, limit))
            return sorted(filter(is_for, found), key=lambda entry: entry.created)

        def run(write: Callable[[bytes], object]) -> Result:
            with store.reading():
                text = _show_to_model(gate, found_in(scopes, asked.limit)) or "Nothing was found."
                others = {s.scope for s in store.shelves() if not asked.scope}.difference(scopes)
                readable = (s for s in sorted(others) if _may_read(gate, chain, s) is Verdict.ALLOW)
                matching = (s for s in readable if any(map(_names_its_scope, found_in([s], 1))))
                more = list(islice(matching, _OTHER_SCOPES))
            if more:
                text += f"\nThere is more in: {', '.join(more)}. Name one as the scope to read it, "
                text += "and this conversation is then influenced by its authors."
            write(f"{text}\n".encode())
            return Result(outcome=Outcome.APPLIED, status=0)

        label, wanted = f"recall in {', '.join(scopes)}", asked.day or asked.query
        context.observer.call("recall", gate.state.redactor.text(f"{label}: {wanted}"))
        permissions = [Permission(Action.MEMORY, f"read:{scope}") for scope in scopes]
        return gate.use("recall", label, run, wanted.encode(errors="replace"), permissions)


def _usual_scopes(chain: Chain) -> list[str]:
    """Other skills' scopes are read only by name, or one could influence every conversation."""
    return [GLOBAL, WORKSPACE, *names_of(chain.others)]


def _may_read(gate: Gate, chain: Chain, scope: str) -> Verdict:
    return gate.policies.current().decide(chain, Action.MEMORY, f"read:{scope}").verdict


def _is_for(chain: Chain, entry: MemoryEntry) -> bool:
    """Whether the chain may have it: a skill does not get the entries of another of its name."""
    readers, writers = (
        {subject.source for subject in subjects if subject.name == entry.scope}
        for subjects in (chain.others, entry.author.subjects)
    )
    return not writers or readers <= writers


def _names_its_scope(entry: MemoryEntry) -> bool:
    """Any other scope's name is untrusted text, which the model would read without influence."""
    return not entry.influences or entry.scope in entry.influences


def _show_to_model(gate: Gate, entries: Sequence[MemoryEntry]) -> str:
    """Record their influence, and quote each on one line, so none can pose as other text."""
    gate.influence(subject for entry in entries for subject in entry.author.subjects)
    quoted = partial(json.dumps, ensure_ascii=False)
    return "\n".join(
        f"- {e.id} ({e.scope} {e.tier}, {e.day}, by {e.byline}) "
        + (f"{quoted(e.topic)}: " if e.topic else "")
        + quoted(e.text)
        for e in entries
    )


def _with_fix(gate: Gate, result: Result) -> Result:
    denial = next(iter(result.denials), None)
    if not denial or denial.action != Action.MEMORY or not denial.rule.startswith("default"):
        return result
    author = author_at(gate)
    fixes = ["ask the user to run `fumehood memory add`"]
    if len(names := names_of(author.subjects)) == 1:
        fixes.insert(0, f"remember it with the scope {names[0]}")
    if author.influences:
        fixes.append(f"to clear the influence of {', '.join(names_of(author.influences))}")
    return replace(result, denials=(replace(denial, fix=", or ".join(fixes)), *result.denials[1:]))
