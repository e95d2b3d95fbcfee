"""`fumehood memory`."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from fumehood.approvals import shortened, visible
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import listed
from fumehood.runtime.tools.memory.entry import LIFETIMES, MAX_TEXT, TIERS, WORKSPACE, MemoryEntry
from fumehood.runtime.tools.memory.memory import Memory

from ..options import WorkspaceGroup, combine, json_option, workspace
from ..output import print_json, print_table, say, when

_FIELDS = "id version text topic tier scope lifetime created expires chain influences"
_SCOPES = "workspace, global, or a subject such as skill:NAME."


def _memory() -> Memory:
    return click.get_current_context().with_resource(Memory(workspace()))


def _to_json(entry: MemoryEntry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in _FIELDS.split()}


def _print(entries: Sequence[MemoryEntry], as_json: bool, empty: str) -> None:
    def row(e: MemoryEntry) -> tuple[str, ...]:
        text = (f"{e.topic}: " if e.topic else "") + " ".join(e.text.split())
        by = "+".join(e.influences) or e.chain[0]
        return e.id, e.day, e.tier, e.scope, by, shortened(text, 70)

    if as_json:
        print_json([_to_json(entry) for entry in entries])
    else:
        print_table(("ID", "DAY", "TIER", "SCOPE", "BY", "TEXT"), map(row, entries), empty)


def _read(text: str) -> str:
    if text != "-":
        return text
    return sys.stdin.buffer.read(8 * MAX_TEXT).decode(errors="surrogateescape")


def _print_saved(e: MemoryEntry) -> None:
    say(visible(f"fumehood: {e.id}, version {e.version}, is in the {e.tier} of {e.scope}."))
    if e.influences:
        say(visible(f"  It carries the influence of {listed(e.influences)}; --own lifts that."))


def _quoted(entry: MemoryEntry) -> str:
    lines = ([f"topic: {entry.topic}"] if entry.topic else []) + entry.text.split("\n")
    return "\n".join(f"│ {visible(line.expandtabs(4))}" for line in lines)


def _edit_in_editor(store: Memory, entry: MemoryEntry) -> None:
    """Open the editor, and offer to reopen it on the same text if the edit is refused."""
    typed: bytes | None = f"{entry.text}\n".encode()
    while (typed := click.edit(typed or b"")) is not None:
        try:
            return _print_saved(store.edit(entry.id, typed.decode(errors="surrogateescape")))
        except FumehoodError as error:
            if not click.confirm(visible(f"fumehood: {error}. Edit it again?"), True, err=True):
                raise
    return say("fumehood: it was left as it is.")


_scope_option = click.option("--scope", metavar="SCOPE", help=f"Only this one: {_SCOPES}")
_TIER, _LIFETIME = (click.Choice(list(c), case_sensitive=False) for c in (TIERS, LIFETIMES))
_entry_options = combine(
    click.option("--topic", metavar="WORDS", help="A scope has one entry for each topic."),
    click.option("--tier", type=_TIER, help="At first archive. The core is in every prompt."),
    click.option("--lifetime", type=_LIFETIME, help="At first permanent; 30d in the log."),
)


@click.group(cls=WorkspaceGroup)
def memory() -> None:
    """See and change what the agent remembers."""


@memory.command("list")
@click.option("--tier", type=_TIER, help="Only this one.")
@_scope_option
@click.option("--day", metavar="DAY", help="Only of today, yesterday, or a day like 2026-01-31.")
@json_option
def list_(tier: str | None, scope: str | None, day: str | None, as_json: bool) -> None:
    """List this workspace's entries and the global ones, newest first."""
    _print(_memory().list(tier=tier, scope=scope, day=day), as_json, "there is no such memory.")


@memory.command()
@_scope_option
@click.option("--limit", default=10, metavar="N", help="At most so many; 10 by default.")
@json_option
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...], scope: str | None, limit: int, as_json: bool) -> None:
    """Find entries, by relevance and age."""
    found = _memory().search(" ".join(words), scope=scope, limit=limit)
    _print(found, as_json, "nothing was found.")


@memory.command()
@_entry_options
@click.option("--scope", metavar="SCOPE", default=WORKSPACE, help=_SCOPES)
@click.argument("text", nargs=-1, required=True)
def add(text: tuple[str, ...], **options: Any) -> None:
    """Remember TEXT, or standard input if it is -."""
    _print_saved(_memory().add(_read(" ".join(text)), **options))


@memory.command()
@json_option
@click.argument("entry_id", metavar="ID")
def show(entry_id: str, as_json: bool) -> None:
    """Show an entry, and the versions that it superseded."""
    *earlier, last = _memory().history(entry_id)
    if as_json:
        print_json(_to_json(last) | {"history": [_to_json(entry) for entry in earlier]})
        return
    for e in (last, *reversed(earlier)):
        lasts = f"until {when(e.expires)}" if e.expires else "permanent"
        state = lasts if e is last else "superseded"
        if e is not last:
            click.echo()
        click.echo(visible(f"{e.id}, version {e.version}: {e.tier} of {e.scope}, {state}"))
        click.echo(visible(f"{when(e.created)}, by {e.byline}"))
        click.echo(_quoted(e))


@memory.command()
@_entry_options
@click.option("--own", is_flag=True, help="You have read it: it no longer carries any influence.")
@click.argument("entry_id", metavar="ID")
@click.argument("text", nargs=-1)
def edit(entry_id: str, text: tuple[str, ...], **options: Any) -> None:
    """Supersede an entry. With no TEXT and no option, your editor opens."""
    store, written = _memory(), _read(" ".join(text)) if text else None
    if written is None and all(value in (None, False) for value in options.values()):
        if not sys.stdin.isatty():
            raise click.UsageError("give the new text, or an option")
        _edit_in_editor(store, store.history(entry_id)[-1])
        return
    _print_saved(entry := store.edit(entry_id, written, **options))
    if options["own"] and written is None:  # Its author may have changed it since it was read.
        click.echo(_quoted(entry), err=True)


@memory.command()
@click.argument("entry_ids", metavar="ID...", nargs=-1, required=True)
def forget(entry_ids: tuple[str, ...]) -> None:
    """Erase entries with their histories. This cannot be undone."""
    say(f"fumehood: forgot {listed(entry.id for entry in _memory().forget(*entry_ids))}.")


@memory.command()
@_scope_option
@click.option("--history", is_flag=True, help="With the versions that were superseded.")
def export(scope: str | None, history: bool) -> None:
    """Print it all as Markdown."""
    click.echo(_memory().export(scope=scope, history=history), nl=False)
