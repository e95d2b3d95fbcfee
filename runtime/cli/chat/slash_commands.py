"""The chat's own `/commands`. They are looked up first, so no skill or bundle can take a name."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import count

from ..changes.checkpoints import tell_reversal
from ..output import print_diff, print_table, say, when
from .agents import print_tree
from .conversations import one_line, spent

if TYPE_CHECKING:
    from .loop import ChatLoop

_KEYS = """\
/NAME TASK uses a skill or a bundle; Tab completes.
Alt-Enter, or \\ and Enter, starts a new line.
Ctrl-C stops the call or the reply. Ctrl-D leaves."""


@frozen
class Command:
    act: Callable[..., None]
    about: str
    takes: str = ""
    """Its arguments, which are all optional."""


def _undo(loop: "ChatLoop", checkpoint_id: str | None = None) -> None:
    tell_reversal("undid", loop.chat.undo(checkpoint_id))


def _diff(loop: "ChatLoop", which: str = "") -> None:
    turns, log = loop.chat.turns(), loop.records.log()
    standing = {checkpoint.id for checkpoint in log if not checkpoint.undone}
    by_turn = {str(t.number): [c for c in t.checkpoints if c in standing] for t in turns}
    if which.lower() == "all":
        ids = [each for ids in by_turn.values() for each in ids]
    elif not which:
        ids = next(filter(None, reversed(by_turn.values())), [])
    else:
        ids = by_turn.get(which, [which])
    labels = {checkpoint.id: checkpoint.command for checkpoint in log}
    for each in ids:
        if each in labels:
            say(click.style(f"checkpoint {each}: {shortened(labels[each], 100)}", dim=True))
        print_diff(loop.records.diff(each))
    if not ids:
        say("fumehood: there are no changes to show.")


def _rewind(loop: "ChatLoop", number: str = "") -> None:
    turns = {str(turn.number): turn for turn in loop.chat.turns()}
    if not number:
        rows = [
            (n, when(t.time), str(len(t.checkpoints)), one_line(t.text, 50))
            for n, t in turns.items()
        ]
        print_table(("N", "TIME", "CHECKPOINTS", "YOU SAID"), rows, "nothing was said yet.")
        say("/rewind N takes files and talk back to before that message." * bool(rows))
        return
    if number not in turns:
        raise FumehoodError(f"there is no message {number}", fix="/rewind lists them")
    for reversal in loop.chat.rewind(turns[number].number):
        tell_reversal("undid", reversal)
    say(f"fumehood: back to before message {number}.")
    loop.draft, loop.held = turns[number].text, None


def _usage(loop: "ChatLoop") -> None:
    click.echo(f"conversation {loop.chat.id}, {shortened(loop.chat.model, 100)}")
    click.echo(spent(loop.chat.usage))
    click.echo(f"context: about {loop.chat.context:,} of {loop.chat.profile.context:,} tokens")


def _influence(loop: "ChatLoop", verb: str = "", name: str | None = None) -> None:
    if verb.lower() == "clear":
        loop.chat.clear_influence(name)
    elif verb:
        raise FumehoodError("it is /influence, or /influence clear [NAME]")
    if not (names := loop.chat.influences):
        click.echo("Nothing influences this conversation.")
        return
    click.echo("The model has heard from these, so their rules bind what cannot be undone:")
    click.echo("\n".join(f"  {shortened(name, 200)}" for name in names))
    click.echo("If you have read and trust what they said: /influence clear [NAME]")


def _agents(loop: "ChatLoop") -> None:
    print_tree(loop.chat.agents())


def _compact(loop: "ChatLoop") -> None:
    say(f"fumehood: {'compacted' if loop.chat.compact() else 'there is nothing to compact'}.")


def _continue(loop: "ChatLoop") -> None:
    if loop.chat.unfinished:
        loop.go_on()
    else:
        say("fumehood: nothing is unfinished.")


def _help(_: "ChatLoop") -> None:
    for name, command in commands().items():
        click.echo(f"{f'{name} {command.takes}':<27}{command.about}")
    click.echo(_KEYS)


def _exit(_: "ChatLoop") -> None:
    raise EOFError


def commands() -> dict[str, Command]:
    return {
        "/undo": Command(_undo, "take back the last checkpoint", "[ID]"),
        "/diff": Command(_diff, "show the last changes, or those of message N", "[N|ID|all]"),
        "/rewind": Command(_rewind, "take files and talk back to before message N", "[N]"),
        "/usage": Command(_usage, "show turns and tokens"),
        "/influence": Command(_influence, "show or clear who has been heard", "[clear [NAME]]"),
        "/agents": Command(_agents, "draw the tree of subagents"),
        "/compact": Command(_compact, "shorten what the model is sent"),
        "/continue": Command(_continue, "go on with what is unfinished"),
        "/help": Command(_help, "show this"),
        "/exit": Command(_exit, "leave; `fumehood resume` comes back"),
    }


def obeyed(loop: "ChatLoop", line: str) -> bool:
    """Whether the line was a command, and so is not for the model."""
    first, *words = line.split()
    name, known = first.lower(), commands()
    if not name.startswith("/"):
        return False
    if command := known.get("/exit" if name == "/quit" else name):
        if len(words) > (most := len(command.takes.split())):
            raise FumehoodError(f"{name} takes {command.takes or count(most, 'argument')}")
        command.act(loop, *words)
        return True
    near = get_close_matches(name[:100], known, 1, 0.75)
    if near and len(words) < 2 and name not in loop.words(""):
        raise FumehoodError(f"there is no command or skill {name}. Did you mean {near[0]}?")
    return False
